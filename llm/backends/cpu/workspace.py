"""The activation buffers of one graph, or of one eager step."""

from collections import defaultdict

from llm.backends.cpu.memory import Memory, reserve


class Workspace:
    """Reuses a buffer once the decoder has dropped it. Ops run in order, so that is safe."""

    def __init__(self) -> None:
        self._memories: list[Memory] = []
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(len(memory) for memory in self._memories)

    def buffer(self, size: int, width: int, rows: int) -> "Buffer":
        free = self._free[size]
        if not free:
            self._memories.append(reserve(size))
            free.append(self._memories[-1].ctypes.data)
        return Buffer(free, width, rows)


class Buffer:
    """`rows` is the address of the step's count of rows in use."""

    __slots__ = ("_free", "address", "rows", "width")

    def __init__(self, free: list[int], width: int, rows: int) -> None:
        self._free = free
        self.address = free.pop()
        self.width = width
        self.rows = rows

    def __del__(self) -> None:
        self._free.append(self.address)
