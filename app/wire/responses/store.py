"""Keeps finished responses in memory, within a limit of bytes. Each API key has its own shelf."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from app.wire.decoding import decode_value
from app.wire.encoding import Fragment, as_pieces, encode_given, fragments
from app.wire.messages import join_result
from app.wire.reply import Json
from app.wire.responses.items import Item
from llm.errors import RequestError
from llm.frontend.request import MAX_CHARACTERS
from llm.frontend.value_count import ValueBudget

# Of the stored items that one request reads. Truncation would let a conversation grow without end.
MAX_RECALLED_BYTES = 4 * MAX_CHARACTERS
MAX_TOOL_IMAGE_BYTES = MAX_RECALLED_BYTES // 2
# Python's own objects around one entry's bytes, and around each of its items.
_OVERHEAD_BYTES = 512
_ITEM_OVERHEAD_BYTES = 48
_ITEM_ID = re.compile(r"[a-z]{1,16}_([0-9a-f]{1,64})_(in)?([0-9]{1,9})")


class _Stored(NamedTuple):
    """Encoded, so that its size is known."""

    body: list[Fragment]
    input: tuple[bytes, ...]
    output: tuple[bytes, ...]
    nbytes: int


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
        pieces = as_pieces(fragments(body))
        output = msgspec.json.decode(b"".join(fragments(body["output"])), type=list[Item])
        given = _encoded(_with_ids(_without_old_images(items), body["id"].removeprefix("resp_")))
        written = _encoded(item.checked("output") for item in output)
        nbytes = _OVERHEAD_BYTES + sum(map(len, pieces))
        nbytes += sum(_ITEM_OVERHEAD_BYTES + len(item) for item in (*given, *written))
        stored = _Stored(body=pieces, input=given, output=written, nbytes=nbytes)
        with self._store.lock:
            if stored.nbytes <= self._store.limit():
                self._responses[body["id"]] = stored
                self.nbytes += stored.nbytes
            self._store.trim()
            return body["id"] in self._responses

    def nbytes_of(self, names: Iterable[str]) -> int:
        """Returns the size of the responses that these ids name, or whose items they name."""
        owners = (f"resp_{found[1]}" if (found := _ITEM_ID.fullmatch(n)) else n for n in names)
        return sum(stored.nbytes for owner in owners if (stored := self._responses.get(owner)))

    def body(self, response_id: str) -> list[Fragment] | None:
        return stored.body if (stored := self._use(response_id)) else None

    def input(self, response_id: str) -> tuple[bytes, ...] | None:
        return stored.input if (stored := self._use(response_id)) else None

    def conversation(self, response_id: str) -> tuple[bytes, ...]:
        if not (stored := self._use(response_id)):
            message = not_stored(response_id)
            raise RequestError(message, "previous_response_id", "previous_response_not_found")
        return (*stored.input, *stored.output)

    def item(self, name: str, param: str) -> bytes:
        if (found := _ITEM_ID.fullmatch(name)) and (stored := self._use(f"resp_{found[1]}")):
            items, index = stored.input if found[2] else stored.output, int(found[3])
            if index < len(items):
                return items[index]
        raise RequestError(not_stored(name), param)

    def delete(self, response_id: str) -> bool:
        with self._store.lock:
            if stored := self._responses.pop(response_id, None):
                self.nbytes -= stored.nbytes
        return stored is not None

    def drop_oldest(self) -> None:
        self.delete(next(iter(self._responses)))

    def _use(self, response_id: str) -> _Stored | None:
        with self._store.lock:
            if stored := self._responses.pop(response_id, None):
                self._responses[response_id] = stored
        return stored


class Recall:
    """Builds the stored items that one request reads, within its limits."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._values = ValueBudget()
        self.nbytes = 0

    def conversation(self, response_id: str) -> list[Item]:
        return self._built(self._shelf.conversation(response_id), "previous_response_id")

    def item(self, name: str, param: str) -> Item:
        return self._built((self._shelf.item(name, param),), param)[0]

    def _built(self, items: tuple[bytes, ...], param: str) -> list[Item]:
        self.nbytes += sum(map(len, items))
        if self.nbytes > MAX_RECALLED_BYTES:
            message = f"A request may read {MAX_RECALLED_BYTES} bytes of stored items."
            raise RequestError(message, param, "context_length_exceeded")
        for data in items:
            self._values.spend(data, param)
        return [decode_value(data, Item) for data in items]


class ResponseStore:
    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self.lock = threading.RLock()  # Large responses are stored and read on threads.
        self._shelves: dict[str, Shelf] = {}

    def shelf(self, scope: str) -> Shelf:
        with self.lock:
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


def _without_old_images(items: list[Item]) -> Iterator[Item]:
    """Tools' oldest images become notes, or an agent's screenshots would end its conversation.

    Half go at once, so that the turns in between find their prefix in the cache.
    """
    left = sum(map(_result_image_bytes, items))
    kept = left if left <= MAX_TOOL_IMAGE_BYTES else MAX_TOOL_IMAGE_BYTES // 2
    for item in items:
        if left > kept and isinstance(item.output, list):
            left -= _result_image_bytes(item)
            yield replace(item, output=join_result(item.output, "input"))
        else:
            yield item


def _result_image_bytes(item: Item) -> int:
    parts = item.output if isinstance(item.output, list) else ()
    return sum(len(part.image_url or "") for part in parts)


def _with_ids(items: Iterable[Item], request_id: str) -> Iterator[Item]:
    """Gives each input item an id of its own, since a page of them starts after an id."""
    taken = set()
    for index, item in enumerate(items):
        name = item.id if item.id and item.id not in taken else f"item_{request_id}_in{index}"
        taken.add(name)
        yield replace(item, id=name)


def _encoded(items: Iterable[Item]) -> tuple[bytes, ...]:
    return tuple(encode_given(item, "input") for item in items)
