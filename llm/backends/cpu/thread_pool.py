"""The threads that run the kernels; see kernels/runtime.c."""

import ctypes
import weakref
from typing import Any

from llm.backends.cpu.library import CallList, KernelLibrary
from llm.errors import LoadError


class ThreadPool:
    """The threads that run kernels. One caller at a time."""

    def __init__(self, library: KernelLibrary, size: int) -> None:
        self.size = size
        library.functions.open_pool.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(library.functions.open_pool(size))
        if not self._handle:
            raise LoadError(f"cannot start {size} threads")
        self._run_calls = library.functions.run_calls
        # At exit the engine's thread may still be inside a step.
        weakref.finalize(self, library.functions.close_pool, self._handle).atexit = False

    def run(self, calls: CallList, step: Any = None) -> None:
        """With a `step`, it stops early once all that step's slots are abandoned."""
        self._run_calls(self._handle, calls.array, calls.count, step and ctypes.byref(step))


_pools: weakref.WeakValueDictionary[tuple[KernelLibrary, int], ThreadPool]
_pools = weakref.WeakValueDictionary()


def shared_pool(library: KernelLibrary, size: int) -> ThreadPool:
    """One pool for all who hold the CPU's lock, since an idle pool spins against a busy one."""
    key = (library, size)
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(library, size))
