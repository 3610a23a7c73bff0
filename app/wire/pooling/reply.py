"""Collects the results of a request's inputs into one reply."""

import struct
from abc import abstractmethod
from collections.abc import Iterable

from app.wire.reply import Chunk, Json, Reply, ReplyName
from llm.frontend.events import Event, Finished, Started


class PoolingReply(Reply):
    def __init__(self, name: ReplyName) -> None:
        self._name = name
        self._items: dict[int, Json] = {}  # A request that is tried anew replaces them.
        self._tokens = 0

    def chunks(self, events: list[Event]) -> Iterable[Chunk]:
        """It is never streamed, so it keeps all for `whole`."""
        for event in events:
            if isinstance(event, Started):
                self._tokens = event.prompt_tokens
            elif isinstance(event, Finished):
                self._items[event.choice] = self._item(event.choice, event.pooled)
        return ()

    def whole(self) -> Json:
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        body = self._body([self._items[index] for index in range(len(self._items))])
        return body | {"model": self._name.model, "usage": usage}

    @abstractmethod
    def _item(self, index: int, pooled: bytes) -> Json:
        """One input's result."""

    @abstractmethod
    def _body(self, items: list[Json]) -> Json:
        """The reply but for its model and usage. `items` are in the order of the inputs."""


def floats_in(pooled: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(pooled) // 4}f", pooled)
