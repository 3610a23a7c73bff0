"""Keeps finished responses in memory, within a limit of bytes. Each API key has its own shelf."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from app.wire.reply import Json
from app.wire.responses.items import Item
from llm.errors import RequestError

# Python's own objects around one entry's bytes, and around each of its items.
_OVERHEAD_BYTES = 512
_ITEM_OVERHEAD_BYTES = 48
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_(in)?([0-9]{1,9})")


class _Stored(NamedTuple):
    """Encoded, so that its size is known."""

    body: bytes
    input: tuple[bytes, ...]
    output: tuple[bytes, ...]

    @property
    def nbytes(self) -> int:
        items = sum(_ITEM_OVERHEAD_BYTES + len(item) for item in (*self.input, *self.output))
        return _OVERHEAD_BYTES + len(self.body) + items


class _Output(Struct):
    output: list[Item]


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

    def put(self, items: list[Item], body: Json) -> bool:
        """Stores a response and its input items, and returns whether they were kept."""
        encode = msgspec.json.encode
        encoded = encode(body)
        output = msgspec.json.decode(encoded, type=_Output).output
        stored = _Stored(
            body=encoded,
            input=tuple(map(encode, _with_ids(items, body["id"].removeprefix("resp_")))),
            output=tuple(encode(item.checked("output")) for item in output),
        )
        if stored.nbytes <= self._store.limit():
            self._responses[body["id"]] = stored
            self.nbytes += stored.nbytes
        self._store.trim()
        return body["id"] in self._responses

    def body(self, response_id: str) -> bytes | None:
        return stored.body if (stored := self._use(response_id)) else None

    def input(self, response_id: str) -> list[Item] | None:
        return list(map(_item, stored.input)) if (stored := self._use(response_id)) else None

    def conversation(self, response_id: str) -> list[Item]:
        if not (stored := self._use(response_id)):
            message = not_stored(response_id)
            raise RequestError(message, "previous_response_id", "previous_response_not_found")
        return list(map(_item, (*stored.input, *stored.output)))

    def item(self, name: str, param: str) -> Item:
        if (found := _ITEM_ID.fullmatch(name)) and (stored := self._use(f"resp_{found[1]}")):
            items, index = stored.input if found[2] else stored.output, int(found[3])
            if index < len(items):
                return _item(items[index])
        raise RequestError(not_stored(name), param)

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


def _with_ids(items: list[Item], request_id: str) -> Iterator[Item]:
    """Gives each input item an id of its own, since a page of them starts after an id."""
    taken = set()
    for index, item in enumerate(items):
        name = item.id if item.id and item.id not in taken else f"item_{request_id}_in{index}"
        taken.add(name)
        yield replace(item, id=name)


def _item(data: bytes) -> Item:
    return msgspec.json.decode(data, type=Item)
