"""The activation buffers of one graph, or of one eager step."""

from collections import defaultdict
from typing import NamedTuple

from llm.backends.cpu.memory import Memory, reserve
from llm.backends.cpu.routing import Routing


class RowSet(NamedTuple):
    """Which rows a buffer holds: the step's tokens, those that need logits, or the experts'."""

    count_address: int
    capacity: int
    routing: int | None = None


class Workspace:
    """Reuses a buffer once the decoder has dropped it. Ops run in order, so that is safe."""

    def __init__(self) -> None:
        self.routing: Routing | None = None
        self._memories: list[Memory] = []
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(len(memory) for memory in self._memories)

    def buffer(self, size: int, width: int, rows: RowSet) -> "Buffer":
        free = self._free[size]
        if not free:
            self._memories.append(reserve(size))
            free.append(self._memories[-1].ctypes.data)
        return Buffer(free, width, rows)


class Buffer:
    __slots__ = ("_free", "address", "rows", "width")

    def __init__(self, free: list[int], width: int, rows: RowSet) -> None:
        self._free = free
        self.address = free.pop()
        self.width = width
        self.rows = rows

    def __del__(self) -> None:
        self._free.append(self.address)
