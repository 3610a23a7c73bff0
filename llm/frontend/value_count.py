"""Counts the values in JSON without building them. Each takes up to 100 bytes once it is built."""

from collections.abc import Iterator
from itertools import accumulate, compress
from operator import not_

from msgspec import Raw

from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned

# This is above 1 MiB of the densest schema, and above a full bias beside 20,000 messages.
MAX_VALUES = 1 << 20
# Keys are the slowest to build, and a field is built in one call. This is above any vocabulary.
MAX_KEYS = 300_000
MAX_FIELDS = 1 << 19
# A call into C takes a few milliseconds for this much JSON.
PIECE_BYTES = 256 << 10
# A value or a key follows each of these marks.
_MARKS_AND_DIGITS = bytes.maketrans(b":[{123456789", b",,,000000000")
# The time to read a number grows with the square of its length, so long ones count by the digit.
_LONG_NUMBER = b"0" * 32
_DEPTH_STEPS = bytes.maketrans(b"{:}", b"\x01\x00\xff")  # As signed bytes.
_NOT_OF_OBJECTS = bytes(set(range(256)) - set(b"{:}"))


def count_values(data: bytes | Raw, most: int) -> int:
    """Returns about how many values and keys there are. It stops counting beyond `most`."""
    count = 0
    for piece in _outside_strings(data):
        marks = piece.translate(_MARKS_AND_DIGITS)
        count += marks.count(b",") + len(_LONG_NUMBER) * marks.count(_LONG_NUMBER)
        if count > most:
            break
    return count


def refuse_too_many_fields(body: bytes) -> None:
    """An unknown field is never built, but its name is compared with those of all known ones."""
    starts = range(0, len(body), PIECE_BYTES)
    if sum(body.count(b":", start, start + PIECE_BYTES) for start in starts) <= MAX_FIELDS:
        return
    depth = fields = 0
    for piece in _outside_strings(body):
        steps = memoryview(piece.translate(_DEPTH_STEPS, _NOT_OF_OBJECTS)).cast("b").tolist()
        depths = list(accumulate(steps, initial=depth))
        fields += list(compress(depths, map(not_, steps))).count(1)  # The colons at depth 1.
        depth = depths[-1]
        if fields > MAX_FIELDS:
            raise RequestError(f"The body has more than {MAX_FIELDS} fields at its top level.")


def _outside_strings(data: bytes | Raw) -> Iterator[bytes]:
    """Yields the JSON without its strings, in pieces."""
    view, is_in_string, open_escape = memoryview(data), False, b""
    for start in range(0, len(view), PIECE_BYTES):
        stop_if_abandoned()
        piece = open_escape + view[start : start + PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[1::2] if is_in_string else parts[::2])
        if len(parts) % 2 == 0:
            is_in_string = not is_in_string


class ValueBudget:
    """The values that may still be built for one request."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def spend(self, data: bytes | Raw, param: str) -> None:
        self._left -= count_values(data, self._left)
        if self._left < 0:
            message = f"The request has more than {MAX_VALUES} JSON values and keys"
            raise RequestError(f"{message}, counting those of {param}.", param)
        if sum(piece.count(b":") for piece in _outside_strings(data)) > MAX_KEYS:
            raise RequestError(f"There are more than {MAX_KEYS} JSON keys in {param}.", param)
