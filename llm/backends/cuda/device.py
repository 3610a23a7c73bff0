"""An NVIDIA card."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from weakref import WeakSet

import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.backends.cuda.requirements import why_no_card
from llm.backends.device import Device, Recording
from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError
from llm.runner.graphs.policy import GraphKind

_FIRST_WITH_BF16 = (8, 0)

cuda: Any = torch.cuda


class NvidiaCard(Device):
    kind = "cuda"
    graphs: GraphKind = "shared"
    cache_share = 0.8

    def __init__(self) -> None:
        if not (torch.version.cuda and cuda.is_available()):
            raise why_no_card()
        self.name = f"cuda, {cuda.get_device_name()}"
        if cuda.get_device_capability() < _FIRST_WITH_BF16:
            raise LoadError(f"the device {self.name} has no bfloat16: it needs Ampere or later")
        if not find_spec("triton"):
            raise LoadError("the device cuda needs Triton: install hotslot's cuda extra")
        self._side_stream = cuda.Stream()
        self._graphs: WeakSet[Any] = WeakSet()

    def free_memory(self) -> int:
        cuda.empty_cache()
        return int(cuda.mem_get_info()[0])

    def total_memory(self) -> int:
        with DEVICE_LOCKS[self.kind]:
            return int(cuda.mem_get_info()[1])

    def release_unused_memory(self) -> None:
        with DEVICE_LOCKS[self.kind]:
            cuda.empty_cache()

    def stage(self, target: Tensor, values: NDArray[Any]) -> Tensor:
        # torch keeps a pool of pinned buffers, and reuses one only when its copy has ended.
        return target.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        pinned.copy_(values, non_blocking=True)
        copied = cuda.Event()
        copied.record()

        def result() -> Tensor:
            copied.synchronize()
            return pinned

        return result

    def wait(self) -> None:
        cuda.current_stream().synchronize()

    def record(self, run: Callable[[], None]) -> Recording:
        """Its bytes are what the shared pool grew by."""
        # A pool ends with its last graph, and its handle must not be used again.
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else None
        graph, stream = cuda.CUDAGraph(), self._side_stream
        run()  # Triton compiles, and cuBLAS makes this thread's handle, outside the capture.
        self.wait()
        # `cuda.stream` restores the stream after a failed capture, which `cuda.graph` may not.
        with _no_garbage_collection(), _own_cublas_workspace(), cuda.stream(stream):
            cuda.empty_cache()
            before = cuda.memory_reserved()
            with cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                run()
        self._graphs.add(graph)
        return Recording(graph.replay, max(0, cuda.memory_reserved() - before))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A retired model's graphs may be garbage, and destroying one would make a capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Makes a capture allocate cuBLAS's workspace in its own pool, which lasts as long as it does.

    torch keeps one workspace for each stream, and frees it when any graph that was captured on
    that stream is destroyed. Since torch has only 32 streams, that may be another model's graph.
    There is no public call for this; `torch.compile` uses the same one.
    """
    clear = torch._C._cuda_clearCublasWorkspaces
    clear()
    try:
        yield
    finally:
        clear()
