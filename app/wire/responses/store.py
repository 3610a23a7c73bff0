"""Keeps finished responses in memory, within a limit of bytes. Each API key has its own shelf."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from app.wire.reply import Json
from llm.errors import RequestError
from llm.frontend.request import Message

# Python's own objects around one entry's bytes.
_OVERHEAD_BYTES = 512


class _Stored(NamedTuple):
    """Encoded, so that its size is known."""

    body: bytes
    prompt: bytes
    output: tuple[bytes, ...]

    @property
    def nbytes(self) -> int:
        return _OVERHEAD_BYTES + sum(map(len, (self.body, self.prompt, *self.output)))


def item_id(prefix: str, request_id: str, index: int) -> str:
    """It holds its response's id, so that items need no index of their own."""
    return f"{prefix}_{request_id}_{index}"


class Shelf:
    def __init__(self, store: "ResponseStore") -> None:
        self._store = store
        self._responses: dict[str, _Stored] = {}  # The least recently used comes first.
        self.nbytes = 0

    @property
    def is_open(self) -> bool:
        return self._store.limit() > 0

    def put(self, prompt: list[Message], body: Json, output: list[Message]) -> bool:
        """Whether it was kept."""
        encode = msgspec.json.encode
        stored = _Stored(encode(body), encode(prompt), tuple(map(encode, output)))
        if stored.nbytes <= self._store.limit():
            self._responses[body["id"]] = stored
            self.nbytes += stored.nbytes
        self._store.trim()
        return body["id"] in self._responses

    def body(self, response_id: str) -> bytes | None:
        return stored.body if (stored := self._use(response_id)) else None

    def conversation(self, response_id: str) -> list[Message]:
        if not (stored := self._use(response_id)):
            message = not_stored(response_id)
            raise RequestError(message, "previous_response_id", "previous_response_not_found")
        prompt = msgspec.json.decode(stored.prompt, type=list[Message])
        return [*prompt, *map(_message, stored.output)]

    def item(self, name: str, param: str) -> Message:
        request_id, _, index = name.partition("_")[2].partition("_")
        stored = self._use(f"resp_{request_id}")
        if not (stored and index.isdecimal() and int(index[:9]) < len(stored.output)):
            raise RequestError(not_stored(name), param)
        return _message(stored.output[int(index[:9])])

    def delete(self, response_id: str) -> bool:
        if stored := self._responses.pop(response_id, None):
            self.nbytes -= stored.nbytes
        return stored is not None

    def drop_oldest(self) -> None:
        self.delete(next(iter(self._responses)))

    def _use(self, response_id: str) -> _Stored | None:
        if stored := self._responses.pop(response_id, None):
            self._responses[response_id] = stored
        return stored


class ResponseStore:
    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self._shelves: dict[str, Shelf] = {}

    def shelf(self, scope: str) -> Shelf:
        self.trim()  # The limit may have been lowered.
        return self._shelves.setdefault(scope, Shelf(self))

    def trim(self) -> None:
        """The fullest shelf makes room, so that one key cannot push the others out."""
        shelves = self._shelves.values()
        while sum(shelf.nbytes for shelf in shelves) > self.limit():
            max(shelves, key=lambda shelf: shelf.nbytes).drop_oldest()


def not_stored(name: str) -> str:
    return (
        f"{name[:100]!r} is not stored here. It may have been sent with store false or another "
        "key, been too large, been deleted, or made way for newer responses."
    )


def _message(data: bytes) -> Message:
    return msgspec.json.decode(data, type=Message)
