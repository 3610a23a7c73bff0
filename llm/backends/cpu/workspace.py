"""The activation buffers of one graph, or of one eager step."""

from collections import defaultdict
from typing import Any, NamedTuple

from llm.backends.cpu import memory


class Allocation:
    """Memory that goes back to its workspace when the last reference to it is dropped."""

    __slots__ = ("_free", "address")

    def __init__(self, free: list[int]) -> None:
        self._free = free
        self.address = free.pop()

    def __del__(self) -> None:
        self._free.append(self.address)


class Workspace:
    """Reuses memory once the model's code has dropped it. Calls run in order, so that is safe."""

    def __init__(self) -> None:
        self._memories: list[memory.Memory] = []
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._memories))

    def allocate(self, size: int) -> Allocation:
        free = self._free[size]
        if not free:
            self._memories.append(memory.reserve(size))
            free.append(self._memories[-1].ctypes.data)
        return Allocation(free)


class RowSet(NamedTuple):
    """Which rows a buffer holds: the step's tokens, those that need logits, or the experts'."""

    capacity: int
    count_address: int
    blocks_address: int | None = None


class Buffer(NamedTuple):
    """What the `cpu` back end's ops pass in place of a tensor."""

    struct: Any  # An `Activation` in kernels/abi.h.
    rows: RowSet
    allocation: Allocation | None

    @property
    def width(self) -> int:
        return int(self.struct.width)

    @property
    def is_floats(self) -> bool:
        return bool(self.struct.stride)
