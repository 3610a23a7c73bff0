"""Runs the decoder on an NVIDIA card: as CUDA graphs, or eagerly."""

from functools import cache, partial

import torch

from llm.backends.cuda.inputs import CudaContext, InputBuffer
from llm.backends.cuda.kernels.attention import tiling_for
from llm.backends.cuda.ops import KERNELS
from llm.backends.cuda.sampler import KernelSampler
from llm.backends.cuda.weights import PackingStore
from llm.backends.device import Device
from llm.backends.rounding import warn_if_wider
from llm.backends.tensors.backend import DecoderBackend, TensorGraph
from llm.backends.tensors.sampler import StepLogits
from llm.layers.block import declared
from llm.layers.decoder import Decoder
from llm.ops.attention import AttentionSpec
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphSupport, NewTokensPolicy
from llm.step import SlotTable
from llm.weights.checkpoint import Checkpoint


class CudaBackend(DecoderBackend):
    name = "cuda"
    kernels = KERNELS
    runs_ahead = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Decoder,
        device: Device,
        dtype: torch.dtype,
        max_step_tokens: int,
        bits: int,
    ) -> None:
        store = PackingStore(device, dtype, bits)
        super().__init__(checkpoint, decoder, device, dtype, store)
        warn_if_wider(store.stored_formats, bits)
        self.graphs = GraphSupport(
            kind=device.graphs,
            policy=NewTokensPolicy,
            compiles_shapes=device.is_accelerator,
        )
        self.description += "" if device.is_accelerator else ", in Triton's interpreter"
        self._max_step_tokens = max_step_tokens

    def allocate(self, slots: SlotTable, pages: int) -> None:
        super().allocate(slots, pages)
        specs = declared(AttentionSpec, self._decoder.layers)
        self._inputs = InputBuffer(
            self._device,
            slots,
            spare_page=self._spare_page,
            state_pages=self.cache_layout.state_pages,
            most_tokens=self._max_step_tokens,
            # Every step asks, and the answer takes a look at each layer.
            tiling=cache(partial(tiling_for, specs, self._dtype)),
        )
        # Outside the graphs' pool, where the next replay of any graph could overwrite them.
        shape = [slots.max_logits, self._decoder.output_width]
        self._logits = self._device.zeros(shape, torch.float32)

    def prepare_sampling(self, graph_budget: float) -> int:
        return int(self._largest_of_ranks(self._sampler.prepare(self._logits, graph_budget)))

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        shape = batch.bucket  # Without chunks, it warms that shape up.
        if batch.chunks:
            logits = sum(chunk.logits for chunk in batch.chunks)
            shape = Bucket(sum(chunk.length for chunk in batch.chunks), logits=max(1, logits))
        self._inputs.stage(batch, shape.tokens)
        self._run(shape)
        return StepLogits(self._logits)

    def capture(self, bucket: Bucket) -> TensorGraph:
        self._stage(ForwardBatch([], bucket))
        recording = self._record(partial(self._run, bucket))
        return TensorGraph(recording, self._stage, self._logits)

    def _make_sampler(self) -> KernelSampler:
        return KernelSampler(
            self._device,
            self._slots,
            self._output_width,
            has_static_shapes=self.graphs.holds_memory,
        )

    def _stage(self, batch: ForwardBatch) -> None:
        self._inputs.stage(batch, batch.bucket.tokens)

    def _run(self, shape: Bucket) -> None:
        inputs = self._inputs.views(shape.tokens)
        inputs = inputs._replace(logit_rows=inputs.logit_rows[: shape.logits])
        logits = self._decoder.forward(CudaContext(self.kernels, inputs, self._sampler.latest))
        self._logits[: len(logits)].copy_(logits)
