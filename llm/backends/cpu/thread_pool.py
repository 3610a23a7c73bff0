"""The threads that run the kernels, and the memory near them; see kernels/runtime.c."""

import ctypes
import weakref
from collections import Counter
from typing import Any

from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.memory import HUGE_PAGE, Memory, round_up
from llm.backends.cpu.topology import Domain, plan_domains
from llm.errors import LoadError


class ThreadPool:
    """The threads that run kernels. One caller at a time."""

    def __init__(
        self, library: KernelLibrary, size: int, domains: list[Domain] | None = None
    ) -> None:
        self.size = size
        domains = domains or plan_domains(size)
        self._node_speeds: Counter[int] = Counter()
        for domain in domains:
            self._node_speeds[domain.node] += domain.workers * domain.speed
        self._functions = functions = library.functions
        structs, masks = _as_structs(library, domains)
        functions.open_pool.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(functions.open_pool(structs, len(structs)))
        if not self._handle:
            raise LoadError(f"cannot start {size} threads")
        self._run_calls = functions.run_calls
        # At exit the engine's thread may still be inside a step.
        weakref.finalize(self, _close, library, self._handle, structs, masks).atexit = False

    def run(self, calls: CallList, step: Any = None) -> None:
        """With a `step`, it stops early once all that step's slots are abandoned."""
        self._run_calls(self._handle, calls.array, calls.count, step and ctypes.byref(step))

    def place_weights(self, stack: Memory) -> None:
        """Puts each share of a matrix on the node that reads it. Call it before any is written.

        `stack` is [matrix, byte], in memory of huge pages. Those stay whole: each goes with its
        first byte. Any thread may read any expert, so a stack of several is interleaved.
        """
        start, total, passed = stack.ctypes.data, self._node_speeds.total(), 0
        first = round_up(start, HUGE_PAGE)
        if len(stack) > 1:
            self._place(first, round_up(start + stack.nbytes, HUGE_PAGE), list(self._node_speeds))
            return
        for node, speed in self._node_speeds.items():
            passed += speed
            end = round_up(start + stack.nbytes * passed // total, HUGE_PAGE)
            self._place(first, end, [node])
            first = end

    def interleave(self, memory: Memory) -> None:
        """Spreads reserved memory over the nodes, for what any thread may read."""
        start = memory.ctypes.data
        self._place(start, start + memory.nbytes, list(self._node_speeds))

    def _place(self, start: int, end: int, nodes: list[int]) -> None:
        if start < end and len(self._node_speeds) > 1:
            self._functions.place_memory(
                ctypes.c_void_p(start),
                ctypes.c_size_t(end - start),
                (ctypes.c_int32 * len(nodes))(*nodes),
                len(nodes),
            )


_pools: weakref.WeakValueDictionary[tuple[KernelLibrary, int], ThreadPool]
_pools = weakref.WeakValueDictionary()


def shared_pool(library: KernelLibrary, size: int) -> ThreadPool:
    """One pool for all who hold the CPU's lock, since an idle pool spins against a busy one."""
    key = (library, size)
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(library, size))


def _as_structs(library: KernelLibrary, domains: list[Domain]) -> tuple[Any, list[Any]]:
    """Returns the domains in C's form, and the masks that they point to."""
    structs, masks = (library.structs.Domain * len(domains))(), []
    for struct, domain in zip(structs, domains, strict=True):
        mask = (ctypes.c_uint8 * (max(domain.cpus, default=-1) // 8 + 1))()
        for cpu in domain.cpus:
            mask[cpu // 8] |= 1 << cpu % 8
        masks.append(mask)
        struct.node, struct.workers, struct.speed = domain.node, domain.workers, domain.speed
        struct.mask, struct.mask_bytes = ctypes.addressof(mask), len(mask)
    return structs, masks


def _close(library: KernelLibrary, handle: ctypes.c_void_p, *_in_use: Any) -> None:
    """The other arguments are what the pool points to, and so must live until now."""
    library.functions.close_pool(handle)
