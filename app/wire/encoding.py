"""Encodes JSON, in pieces where one call would hold the GIL too long."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw

from app.wire.gil import long_call
from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.value_count import PIECE_BYTES

_NUMBERS_A_PIECE = 1 << 15
# JSON allows these raw, but some clients split a stream's lines on them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

Fragment = bytes | memoryview


class Numbers:
    """Packed numbers, which are written as an array."""

    def __init__(self, view: memoryview) -> None:
        self.view = view


_ENCODER = msgspec.json.Encoder(enc_hook=lambda numbers: numbers.view.tolist())


def encode(value: object) -> bytes:
    data = _ENCODER.encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


def encoded(value: object) -> Raw:
    """Encodes a small part of a reply ahead. It then costs no objects, and `fragments` skips it."""
    return Raw(encode(value))


def encode_given(value: object, param: str) -> bytes:
    """Encodes a value that came in a request, and so may be large or deep."""
    try:
        with long_call():
            return encode(value)
    except RecursionError:
        raise RequestError(f"{param} is nested too deeply.", param) from None


def fragments(value: object) -> Iterator[Fragment]:
    """Yields a value's JSON, from calls that are each short."""
    match value:
        case Raw():
            yield from slices(memoryview(value))
        case dict():
            yield b"{"
            for index, (key, item) in enumerate(value.items()):
                yield b"%b%b:" % (b"," if index else b"", encode(key))
                yield from fragments(item)
            yield b"}"
        case list():
            yield b"["
            for index, item in enumerate(value):
                yield b"," if index else b""
                yield from fragments(item)
            yield b"]"
        case Numbers(view=view):
            yield b"["
            for start in range(0, len(view), _NUMBERS_A_PIECE):
                yield b"," if start else b""
                yield encode(view[start : start + _NUMBERS_A_PIECE].tolist())[1:-1]
            yield b"]"
        case str() if len(value) > PIECE_BYTES:
            yield b'"'
            for start in range(0, len(value), PIECE_BYTES):
                yield encode(value[start : start + PIECE_BYTES])[1:-1]
            yield b'"'
        case _:
            yield encode(value)


def slices(view: memoryview) -> Iterator[memoryview]:
    return (view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES))


def as_pieces(parts: Iterable[Fragment]) -> list[Fragment]:
    """Joins small fragments. Large ones stay as they are, so that repeats share their memory."""
    pieces: list[Fragment] = []
    pending = bytearray()
    for part in parts:
        is_large = len(part) >= PIECE_BYTES
        if pending and (is_large or len(pending) >= PIECE_BYTES):
            pieces.append(bytes(pending))
            pending.clear()
        if is_large:
            pieces.append(part)
        else:
            pending += part
        if len(pending) >= PIECE_BYTES or is_large:
            stop_if_abandoned()
    return [*pieces, bytes(pending)] if pending else pieces
