"""Loads the build of the kernels that suits this CPU."""

import ctypes
import weakref
from functools import cache
from importlib.util import find_spec
from typing import get_args

from llm.backends.cpu.abi import Layout, Op
from llm.errors import LoadError
from llm.settings import InstructionSet


class KernelLibrary:
    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.library = ctypes.CDLL(path)  # Calls through it release the GIL.
        self.library.open_team.restype = ctypes.c_void_p
        self.library.cpu_runs.restype = ctypes.c_bool
        self.library.packed_bytes.restype = ctypes.c_size_t
        self.layout = Layout.in_dll(self.library, "layout")
        self._addresses: dict[str, int] = {}

    def address(self, kernel: str) -> int:
        if kernel not in self._addresses:
            self._addresses[kernel] = ctypes.addressof(ctypes.c_char.in_dll(self.library, kernel))
        return self._addresses[kernel]


class ThreadPool:
    """The threads that run ops. One caller at a time."""

    def __init__(self, kernels: KernelLibrary, size: int) -> None:
        self.size = size
        self._handle = ctypes.c_void_p(kernels.library.open_team(size))
        if not self._handle:
            raise LoadError(f"cannot start {size} threads")
        self._run_ops = kernels.library.run_ops
        # At exit the engine's thread may still be inside a step.
        weakref.finalize(self, kernels.library.close_team, self._handle).atexit = False

    def run(self, ops: ctypes.Array[Op] | Op, count: int = 1) -> None:
        self._run_ops(self._handle, ctypes.byref(ops), count)


_teams: weakref.WeakValueDictionary[tuple[KernelLibrary, int], ThreadPool] = (
    weakref.WeakValueDictionary()
)


def shared_pool(kernels: KernelLibrary, size: int) -> ThreadPool:
    """For callers that hold the CPU's turn. An idle team would spin against a busy one."""
    return _teams.get((kernels, size)) or _teams.setdefault(
        (kernels, size), ThreadPool(kernels, size)
    )


def supported_instruction_sets() -> list[str]:
    """Best first."""
    cpu_runs = _load("portable").library.cpu_runs
    return [name for name in get_args(InstructionSet) if cpu_runs(name.encode())]


def load_kernels(instruction_set: str | None) -> KernelLibrary:
    supported = supported_instruction_sets()
    if instruction_set and instruction_set not in supported:
        raise LoadError(f"this CPU lacks {instruction_set}; it runs {', '.join(supported)}")
    return _load(instruction_set or supported[0])


@cache
def _load(name: str) -> KernelLibrary:
    found = find_spec(f"{__package__}._kernels_{name}")
    if not (found and found.origin):
        raise LoadError("the C kernels are not built: install hotslot with pip, or run make")
    return KernelLibrary(name, found.origin)
