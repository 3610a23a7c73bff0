"""Renders events as a chat completion, or as its chunks."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from app.http.errors import ApiError
from llm.events import Event, Failed, Finished, Started, Text, Usage

Json = dict[str, Any]


class ChatReply:
    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._include_usage = include_usage

    async def whole(self, batches: AsyncIterator[list[Event]]) -> Json:
        events = [event async for batch in batches for event in batch]
        last = events[-1]
        if isinstance(last, Failed):
            raise ApiError(500, last.message)
        assert isinstance(last, Finished)
        content = "".join(event.text for event in events if isinstance(event, Text))
        message = {"role": "assistant", "content": content, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": last.reason}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(last.usage),
        }

    async def chunks(
        self, batches: AsyncIterator[list[Event]]
    ) -> AsyncGenerator[list[Json | str], None]:
        async for events in batches:
            yield [chunk for event in events for chunk in self._render(event)]

    def _render(self, event: Event) -> list[Json | str]:
        match event:
            case Text(text):
                return [self._delta({"content": text})] if text else []
            case Started():
                return [self._delta({"role": "assistant", "content": ""})]
            case Finished(reason, usage):
                last = [self._chunk([], _usage(usage))] if self._include_usage else []
                return [self._delta({}, reason), *last, "[DONE]"]
            case Failed(message):
                return [ApiError(500, message).body]

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk([choice], None)

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": "chat.completion.chunk", "choices": choices}
        return chunk | {"usage": usage} if self._include_usage else chunk


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
