"""The base of the back ends written in torch: the KV cache and sampling, on any device."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.backends.device import Device, Recording
from llm.backends.tensors.sampler import Sampler, StepLogits
from llm.backends.tensors.weights import TensorStore
from llm.device_lock import DEVICE_LOCKS
from llm.models.spec import ModelSpec
from llm.models.weights import WeightReader
from llm.runner.backend import Graph, GraphKind, Padding
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import BLOCK_TOKENS, Floats, SampleRequest, SlotTable
from llm.weights.checkpoint import Checkpoint

Shape = tuple[int, ...]
Cache = tuple[Tensor, Tensor]  # One layer's keys and values, each [place, head, dim].


@dataclass(frozen=True)
class TensorGraph:
    """`stage` copies a pass's inputs to where the recording reads them."""

    recording: Recording
    stage: Callable[[ForwardBatch], None]
    logits: Tensor

    @property
    def nbytes(self) -> int:
        return self.recording.nbytes

    def replay(self, part: ForwardBatch) -> StepLogits:
        self.stage(part)
        self.recording.replay()
        return StepLogits(self.logits)


class TensorBackend:
    name: str
    graphs: GraphKind = "none"
    padding: Padding = "none"
    compiles_shapes = runs_ahead = is_batch_invariant = False

    def __init__(
        self, device: Device, kv_shapes: list[tuple[Shape, Shape]], dtype: torch.dtype
    ) -> None:
        """Each layer has the shape of one token's keys, and of its values."""
        self.description = f"{self.name}, {str(dtype).removeprefix('torch.')}"
        self.turn = DEVICE_LOCKS[device.kind]
        self._device = device
        self._kv_shapes = kv_shapes
        self._dtype = dtype
        width = sum(math.prod(shape) for pair in kv_shapes for shape in pair)
        self.block_bytes = BLOCK_TOKENS * width * dtype.itemsize

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        def reserve(shape: Shape) -> Tensor:
            return self._device.zeros(((blocks + 1) * BLOCK_TOKENS, *shape), self._dtype)

        self._caches = [(reserve(keys), reserve(values)) for keys, values in self._kv_shapes]
        self._spare_block = blocks  # Padding is written there.
        self._rows = rows
        self._sampler = Sampler(self._device, rows, self.padding == "all" and self.compiles_shapes)

    def capture(self, bucket: Bucket) -> Graph[StepLogits]:
        raise NotImplementedError

    def wait(self) -> None:
        self._device.wait()

    def fetch(self, logits: StepLogits, indices: list[int]) -> None:
        self._sampler.fetch(logits, indices)

    def view(self, logits: StepLogits, index: int) -> Floats:
        return self._sampler.view(logits, index)

    def sample(self, logits: StepLogits, picks: list[SampleRequest]) -> Iterable[int]:
        return self._sampler.sample(logits, picks)


class DecoderBackend(TensorBackend):
    """One that runs our own decoder."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, device: Device, dtype: torch.dtype
    ) -> None:
        kv_shape = (spec.kv_heads, spec.head_dim)
        super().__init__(device, [(kv_shape, kv_shape)] * len(spec.layers), dtype)
        self.attention_break_even = spec.attention_break_even
        self._spec = spec
        self._weights = WeightReader(checkpoint, spec, TensorStore(device, dtype)).read()

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        super().allocate(rows, blocks)
        # Padding has the position past the last, so no true token attends to it.
        tables = self._spec.rope_tables(rows.tokens.shape[1] + 1).items()
        self._rope_tables = {r: self._device.copy(t, torch.float32) for r, t in tables if r.width}
