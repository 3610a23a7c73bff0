"""Which replica has probably cached a prompt, judged from the text that was sent to each."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from llm.frontend.request import Chat, Image, Infill, Request

_PIECE_BYTES = 512
_NEWEST_MARKS = 32
# Marks are made on the event loop. This much of a prompt fills a context of a million tokens.
_MOST_BYTES = 4 << 20
# An image weighs as much as a text of about as many tokens.
_IMAGE_BYTES = 4096
# Less than this share of a prompt is not worth a longer line.
_LEAST_SHARE = 0.1
_MOST_MARKS = 200_000
_MOST_HOLDERS = 8


class Mark(NamedTuple):
    """A prefix of a prompt."""

    digest: bytes
    share: float


def marks_of(request: Request) -> list[Mark]:
    """The last few prefixes, and ever sparser ones before them, shortest first."""
    running = hashlib.blake2b((request.adapter + request.cache_scope).encode(), digest_size=8)
    prefixes, size = [], 0
    for part in _parts(request):
        for start in range(0, min(len(part), _MOST_BYTES - size), _PIECE_BYTES):
            running.update(piece := part[start : start + _PIECE_BYTES])
            size += len(piece)
            prefixes.append((running.digest(), size))
        if size >= _MOST_BYTES:
            break
    return [
        Mark(digest, end / size)
        for number, (digest, end) in enumerate(prefixes, 1)
        if number > len(prefixes) - _NEWEST_MARKS or number.bit_count() == 1
    ]


def _parts(request: Request) -> Iterator[bytes]:
    prompt, encode = request.prompts[0], msgspec.json.encode
    if isinstance(prompt, Chat):
        yield encode(prompt.tools) * bool(prompt.tools)
        for message in prompt.messages:
            yield encode(replace(message, images=()))
            yield from map(_sample, message.images)
    elif isinstance(prompt, Infill):
        yield from map(encode, (*prompt.files, prompt.prefix, prompt.suffix))
    else:
        yield encode(prompt.content)


def _sample(image: Image) -> bytes:
    """Tells files apart by their size and by evenly spread bytes. Hashing all would take long."""
    file = image.file or image.url
    return msgspec.msgpack.encode((len(file), file[:: len(file) // _IMAGE_BYTES + 1]))


class PrefixTable:
    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, tuple[str, ...]] = OrderedDict()

    def note(self, marks: list[Mark], replica: str) -> None:
        for mark in marks:
            others = (each for each in self._holders.pop(mark.digest, ()) if each != replica)
            self._holders[mark.digest] = (replica, *others)[:_MOST_HOLDERS]
        while len(self._holders) > _MOST_MARKS:
            self._holders.popitem(last=False)

    def holders(self, marks: list[Mark]) -> Iterator[tuple[str, ...]]:
        """Of each known prefix, the longest first."""
        for mark in reversed(marks):
            if mark.share >= _LEAST_SHARE and mark.digest in self._holders:
                yield self._holders[mark.digest]
