"""What every reply can do, and the envelope that chat and text completions share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.events import Echo, Event, Failed, Finished, Started, Token, Usage
from llm.frontend.request import Request

Json = dict[str, Any]
Chunk = Json | str  # A string, such as `[DONE]`, is sent as it is.
ChoiceEvent = Echo | Token | Finished


class ReplyName(NamedTuple):
    request_id: str
    model: str


class Reply(ABC):
    """Renders a request's events, a batch at a time and on any thread. It never gets `Failed`."""

    # Whether its first and last chunks repeat the request, and all of the reply so far.
    repeats: ClassVar[bool] = False

    @property
    def is_cut(self) -> bool:
        """Whether it has ended before its events have."""
        return False

    @abstractmethod
    def chunks(self, events: list[Event]) -> Iterable[Chunk]:
        """Yields what a stream sends for these events."""

    def last_chunks(self) -> list[Chunk]:
        return []

    def failure(self, error: Json) -> list[Json]:
        """What ends a stream that has failed."""
        return [error]

    def collect(self, events: list[Event]) -> None:
        """Takes events for `whole`."""
        for _ in self.chunks(events):
            pass

    @abstractmethod
    def whole(self) -> Json | list[Json]:
        """Returns the reply so far."""


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, name: ReplyName, request: Request, include_usage: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{name.request_id}",
            "created": int(time.time()),
            "model": name.model,
        }
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._choices = len(request.prompts) * request.n
        self._has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        self._include_usage = include_usage
        self._usage = Usage()
        self._by_choice: list[list[ChoiceEvent]] = []

    def collect(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Started):
                self._by_choice, self._usage = [[] for _ in range(self._choices)], Usage()
            elif isinstance(event, ChoiceEvent):
                self._by_choice[event.choice].append(event)
                self._count(event)

    def whole(self) -> Json:
        choices = []
        for index, events in enumerate(self._by_choice):
            stop_if_abandoned()
            choices.append(self._choice(index, events))
            events.clear()  # Freeing all at the end could hold the GIL for long.
        usage = _usage(self._usage)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def chunks(self, events: list[Event]) -> Iterator[Chunk]:
        for event in events:
            assert not isinstance(event, Failed)
            self._count(event)
            for delta in self._deltas(event):
                yield self._chunk([delta], None)

    def last_chunks(self) -> list[Chunk]:
        if self._include_usage:
            return [self._chunk([], _usage(self._usage)), "[DONE]"]
        return ["[DONE]"]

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
        chunk = self._chunk_head.copy()
        chunk["choices"] = choices
        if self._include_usage:
            chunk["usage"] = usage
        return chunk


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
