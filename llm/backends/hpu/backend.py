"""Runs the decoder on padded batches: as HPU graphs, as compiled layers, or eagerly."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llm.backends.device import Device, Recording
from llm.backends.hpu.attention import FlatAttention, GroupAttention, PromptAttention
from llm.backends.hpu.cache import StripCache
from llm.backends.hpu.device import GaudiCard
from llm.backends.hpu.inputs import InputPacker
from llm.backends.hpu.ops import KERNELS, StaticContext, fuse_if_possible
from llm.backends.tensors.backend import DecoderBackend, TensorGraph
from llm.backends.tensors.sampler import StepLogits
from llm.layers.block import Layer, declared
from llm.layers.decoder import Decoder
from llm.layers.network import run_layer
from llm.ops.moe import ExpertsSpec
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphSupport, StaticPolicy
from llm.step import SlotTable
from llm.weights.checkpoint import Checkpoint

RunLayer = Callable[[StaticContext, Layer, Tensor], Tensor]


class StaticBackend(DecoderBackend):
    name = "hpu"
    kernels = KERNELS
    graphs = GraphSupport(policy=StaticPolicy)

    def __init__(
        self, checkpoint: Checkpoint, decoder: Decoder, device: Device, dtype: torch.dtype
    ) -> None:
        super().__init__(checkpoint, decoder, device, dtype)
        if device.kind == "hpu":
            self.graphs = GraphSupport(
                kind=device.graphs, policy=StaticPolicy, compiles_shapes=True
            )
        if isinstance(device, GaudiCard) and device.has_fused_experts:
            with self.lock:
                for spec in declared(ExpertsSpec, decoder.layers):
                    fuse_if_possible(spec)
        self._compiled_layer = device.compile(run_layer) if self.graphs.kind == "compiled" else None
        self._has_compiled = False  # It stays so if graphs are turned off.

    def allocate(self, slots: SlotTable, pages: int) -> None:
        super().allocate(slots, pages)
        self._packer = InputPacker(slots, self.cache_layout.groups, self._spare_page)
        # A step's batches all write here, and their padding to the last row.
        shape = [slots.max_logits + 1, self._decoder.output_width]
        self._logits = self._device.zeros(shape, torch.float32)

    def prepare_sampling(self, graph_budget: float) -> int:
        if self._has_compiled:
            self._sampler.compile_filters()
        return int(self._largest_of_ranks(self._sampler.prepare(self._logits, graph_budget)))

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        self._run(self._device.upload(self._packer.pack(batch)), batch.bucket, run_layer)
        return StepLogits(self._logits)

    def capture(self, bucket: Bucket) -> TensorGraph:
        # Capturing runs the batch too, so it must write nowhere that matters.
        packed = self._device.upload(self._packer.pack(ForwardBatch([], bucket)))
        if self._compiled_layer:
            self._has_compiled = True
            recording = Recording(partial(self._run, packed, bucket, self._compiled_layer), 0)
            recording.replay()
        else:
            recording = self._record(partial(self._run, packed, bucket, run_layer))
        return TensorGraph(recording, partial(self._stage, packed), self._logits)

    def _make_cache(self, pages: int) -> None:
        self._cache = StripCache(self._device, self.cache_layout, pages, self._dtype)

    def _stage(self, packed: Tensor, batch: ForwardBatch) -> None:
        self._device.stage(packed, self._packer.pack(batch))

    def _run(self, packed: Tensor, bucket: Bucket, run: RunLayer) -> None:
        # A graph keeps every tensor that is alive at a launch, so the batch's own are gone by then.
        self._forward(packed, bucket, run)
        self._device.launch()

    def _forward(self, packed: Tensor, bucket: Bucket, run: RunLayer) -> None:
        inputs = self._packer.unpack(packed, bucket)
        build = partial(PromptAttention, device=self._device) if bucket.is_prompt else FlatAttention
        positions = inputs.tokens.positions
        attentions: list[GroupAttention] = [
            build(self._cache, pages, positions, window=group.window, dtype=self._dtype)
            for group, pages in zip(self.cache_layout.groups, inputs.groups, strict=True)
        ]
        context = StaticContext(self.kernels, inputs.tokens, attentions, self._device.launch)
        logits = self._decoder.forward(context, partial(self._launch_layer, run))
        self._logits.index_copy_(0, inputs.logit_targets, logits)

    def _launch_layer(
        self, run: RunLayer, context: StaticContext, layer: Layer, hidden: Tensor
    ) -> Tensor:
        # Launched apart, equal layers are one program, which the device compiles once.
        self._device.launch()
        return run(context, layer, hidden)
