"""Runs the decoder in padded passes: as HPU graphs, as compiled layers, or eagerly."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llm.backends.device import Device, Recording
from llm.backends.hpu.attention import FlatAttention, PromptAttention
from llm.backends.hpu.inputs import pack, unpack
from llm.backends.hpu.ops import StaticOps
from llm.backends.tensors.backend import DecoderBackend, TensorGraph
from llm.backends.tensors.sampler import StepLogits
from llm.models.decoder import forward, run_layer
from llm.models.spec import ModelSpec
from llm.models.weights import Layer, Linear
from llm.runner.backend import Padding
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import SlotTable
from llm.weights.checkpoint import Checkpoint

RunLayer = Callable[..., Tensor]


class StaticBackend(DecoderBackend):
    name = "hpu"
    padding: Padding = "all"

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, device: Device, dtype: torch.dtype
    ) -> None:
        super().__init__(checkpoint, spec, device, dtype)
        if device.kind == "hpu":
            self.graphs, self.compiles_shapes = device.graphs, True
        self._compiled_layer = device.compile(run_layer) if self.graphs == "compiled" else None

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        super().allocate(rows, blocks)
        # A step's passes all write here, and their padding to the last row.
        shape = [rows.max_logits + 1, self._spec.vocab_size]
        self._logits = self._device.zeros(shape, torch.float32)
        if self.compiles_shapes:
            self._sampler.warm_up(self._logits)

    def run_eager(self, part: ForwardBatch) -> StepLogits:
        packed = self._device.upload(pack(part, self._rows, self._spare_block))
        self._run(packed, part.bucket, run_layer)
        return StepLogits(self._logits)

    def capture(self, bucket: Bucket) -> TensorGraph:
        device = self._device
        # Capturing runs the pass too, so it must write nowhere that matters.
        packed = device.upload(pack(ForwardBatch([], bucket), self._rows, self._spare_block))
        if self._compiled_layer:
            recording = Recording(partial(self._run, packed, bucket, self._compiled_layer), 0)
            recording.replay()
        else:
            recording = device.record(partial(self._run, packed, bucket, run_layer))
        return TensorGraph(recording, partial(self._stage, packed), self._logits)

    def _stage(self, packed: Tensor, part: ForwardBatch) -> None:
        self._device.stage(packed, pack(part, self._rows, self._spare_block))

    def _run(self, packed: Tensor, bucket: Bucket, run: RunLayer) -> None:
        spec, inputs = self._spec, unpack(packed, bucket)
        build = partial(PromptAttention, self._device) if bucket.is_prompt else FlatAttention
        windows = {layer.window for layer in spec.layers}
        attentions = {window: build(inputs, window, self._dtype) for window in windows}
        ops = StaticOps(spec, self._rope_tables, inputs, attentions)
        logits = forward(ops, spec, self._weights, partial(self._run_layer, run))
        self._logits.index_copy_(0, inputs.logit_places, logits)
        del logits, ops, attentions, inputs  # A graph keeps what is alive at a launch.
        self._device.launch()

    def _run_layer(
        self,
        run: RunLayer,
        ops: StaticOps,
        spec: ModelSpec,
        layer: Layer[Linear, Tensor],
        index: int,
        is_last: bool,
        hidden: Tensor,
    ) -> Tensor:
        ops.enter_layer(spec.layers[index], self._caches[index])
        # Launched apart, the layers are one program that the device compiles once.
        self._device.launch()
        return run(ops, spec, layer, index, is_last, hidden)
