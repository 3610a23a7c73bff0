"""Counts the values in JSON without building them. Each takes up to 100 bytes once it is built."""

from msgspec import Raw

from app.wire.pacing import PIECE_BYTES, checkpoint
from llm.errors import RequestError

# This is above 1 MiB of the densest schema, and above a bias on each of 500,000 tokens.
MAX_VALUES = 1 << 20
# A value or a key follows each of these marks.
_MARKS_AND_DIGITS = bytes.maketrans(b":[{123456789", b",,,000000000")
# The time to read a number grows with the square of its length, so long ones count by the digit.
_LONG_NUMBER = b"0" * 32


def count_values(data: bytes | Raw, most: int) -> int:
    """Returns about how many values and keys there are. It stops counting beyond `most`."""
    view, count = memoryview(data), 0
    is_in_string, open_escape = False, b""
    for start in range(0, len(view), PIECE_BYTES):
        checkpoint()
        piece = open_escape + view[start : start + PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[1::2] if is_in_string else parts[::2]).translate(_MARKS_AND_DIGITS)
        count += outside.count(b",") + len(_LONG_NUMBER) * outside.count(_LONG_NUMBER)
        if count > most:
            break
        if len(parts) % 2 == 0:
            is_in_string = not is_in_string
    return count


class ValueBudget:
    """The values that may still be built for one request."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def spend(self, data: bytes | Raw, param: str) -> None:
        self._left -= count_values(data, self._left)
        if self._left < 0:
            message = f"With {param}, the request has more than {MAX_VALUES} JSON values and keys."
            raise RequestError(message, param)
