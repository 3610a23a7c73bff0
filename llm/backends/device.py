"""What the back ends ask of a device, and how the CPU does it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError, first_line
from llm.hardware import free_memory, total_memory
from llm.runner.graphs.policy import GraphKind

Function = TypeVar("Function", bound=Callable[..., Any])


class Recording(NamedTuple):
    replay: Callable[[], None]
    nbytes: int


class Device:
    kind = name = "cpu"
    graphs: GraphKind = "none"
    # Of the memory that the weights and graphs leave, what the KV cache may take by default.
    cache_share = 0.5

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def failure(self) -> str | None:
        """Why it is lost for good, where that can be known without a step."""
        return None

    def free_memory(self) -> int:
        return free_memory()

    def total_memory(self) -> int:
        return total_memory()

    def release_unused_memory(self) -> None:
        """What torch keeps for later, so that other programs can have it."""

    @contextmanager
    def holding(self, what: str) -> Iterator[None]:
        """For a load. A card's own errors, out of memory among them, are RuntimeErrors."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            reason = first_line(error)
            raise LoadError(f"the device {self.kind} cannot hold {what}: {reason}") from error

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.kind)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.is_accelerator:
            return self.empty(shape, dtype).zero_()
        # NumPy's zeros take memory only once used.
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
        return torch.from_numpy(untouched).view(dtype).view(*shape)

    def copy(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Of a tensor on the host, at load."""
        values = values.to(dtype)
        with DEVICE_LOCKS[self.kind]:
            return self.empty(values.shape, dtype).copy_(values)

    def stage(self, target: Tensor, values: NDArray[Any]) -> Tensor:
        """Queues a step's copy to the device. The caller must not change `values` afterwards."""
        return target.copy_(torch.from_numpy(values))

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self.stage(self.empty(values.shape, torch.from_numpy(values).dtype), values)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        """Queues a copy to the host. Calling the result waits for it, and for nothing later."""
        copied = values.cpu()
        return lambda: copied

    def launch(self) -> None:
        """Starts the operations so far, where the device collects them first."""

    def wait(self) -> None:
        """Until all operations so far have ended."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """Each is [1, head, token, dim]. The mask is added; without one, attention is causal."""
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )

    def record(self, run: Callable[[], None]) -> Recording:
        """Where graphs are separate or shared. `run` may be called more than once."""
        raise NotImplementedError

    def compile(self, function: Function) -> Function:
        """Where graphs are compiled."""
        raise NotImplementedError
