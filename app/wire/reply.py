"""What every reply can do, and the envelope that chat and text completions share."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import starmap
from typing import Any, ClassVar, NamedTuple, Protocol

from llm.frontend.events import Echo, Event, Failed, Finished, Started, Token, Usage
from llm.frontend.request import Request

Json = dict[str, Any]
ChoiceEvent = Echo | Token | Finished


class ReplyName(NamedTuple):
    request_id: str
    model: str


class Reply(Protocol):
    async def whole(self, batches: AsyncIterator[list[Event]]) -> Json: ...

    def chunks(
        self, batches: AsyncIterator[list[Event]]
    ) -> AsyncGenerator[list[Json | str], None]: ...

    def failure(self, error: Json) -> list[Json]:
        """What ends a stream that has failed."""


class ChoicesReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, name: ReplyName, request: Request, include_usage: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{name.request_id}",
            "created": int(time.time()),
            "model": name.model,
        }
        self._choices = len(request.prompts) * request.n
        self._has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        self._include_usage = include_usage
        self._usage = Usage()

    async def whole(self, batches: AsyncIterator[list[Event]]) -> Json:
        by_choice: list[list[ChoiceEvent]] = []
        async for events in batches:
            for event in events:
                if isinstance(event, Failed):
                    raise event.error()
                if isinstance(event, Started):
                    by_choice, self._usage = [[] for _ in range(self._choices)], Usage()
                else:
                    by_choice[event.choice].append(event)
                    self._count(event)
        rendering = starmap(self._choice, enumerate(by_choice))
        # Many thousand logprobs take long enough to stall the other streams.
        choices = await asyncio.to_thread(list, rendering) if self._has_logprobs else [*rendering]
        usage = _usage(self._usage)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    async def chunks(
        self, batches: AsyncIterator[list[Event]]
    ) -> AsyncGenerator[list[Json | str], None]:
        async for events in batches:
            chunks: list[Json | str] = []
            for event in events:
                if isinstance(event, Failed):
                    yield chunks
                    raise event.error()
                self._count(event)
                chunks += (self._chunk([delta], None) for delta in self._deltas(event))
            yield chunks
        yield (
            [self._chunk([], _usage(self._usage)), "[DONE]"] if self._include_usage else ["[DONE]"]
        )

    def failure(self, error: Json) -> list[Json]:
        return [error]

    @abstractmethod
    def _choice(self, index: int, events: list[ChoiceEvent]) -> Json:
        """A whole choice. Its last event is `Finished`."""

    @abstractmethod
    def _deltas(self, event: Started | ChoiceEvent) -> list[Json]:
        """The choices that an event streams, each in a chunk of its own."""

    def _count(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._usage += event.usage

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._include_usage else chunk


def finish_reason(events: list[ChoiceEvent]) -> str | None:
    return events[-1].reason if isinstance(events[-1], Finished) else None


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
