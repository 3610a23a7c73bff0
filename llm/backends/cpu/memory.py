"""Memory that comes straight from the system: zeroed, aligned, and resident only once touched."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

Memory = NDArray[np.uint8]

HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20
CACHE_LINE = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def reserve(size: int) -> Memory:
    """Returns to the system when the last view of it goes."""
    is_huge = size >= HUGE_PAGE
    mapped = round_up(size, HUGE_PAGE) + HUGE_PAGE if is_huge else max(size, 1)
    mapping = mmap.mmap(-1, mapped, mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    if not is_huge:
        return memory
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


class Arena:
    """Packs pieces end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest: Memory = np.empty(0, np.uint8)

    def take(self, size: int) -> Memory:
        if size > len(self._rest):
            self._rest = reserve(max(size, _ARENA_BYTES))
        piece, self._rest = self._rest[:size], self._rest[round_up(size, CACHE_LINE) :]
        return piece
