"""Runs the decoder on an NVIDIA card: as CUDA graphs, or eagerly."""

from functools import partial

import torch

from llm.backends.cuda.inputs import InputBuffer
from llm.backends.cuda.ops import TritonOps
from llm.backends.device import Device
from llm.backends.tensors.backend import DecoderBackend, TensorGraph
from llm.backends.tensors.sampler import StepLogits
from llm.models.decoder import forward
from llm.models.spec import ModelSpec
from llm.runner.backend import Padding
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import SlotTable
from llm.weights.checkpoint import Checkpoint


class CudaBackend(DecoderBackend):
    name = "cuda"
    padding: Padding = "tokens"
    runs_ahead = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        device: Device,
        dtype: torch.dtype,
        max_step_tokens: int,
    ) -> None:
        super().__init__(checkpoint, spec, device, dtype)
        self.graphs, self.compiles_shapes = device.graphs, device.is_accelerator
        self.description += "" if device.is_accelerator else ", in Triton's interpreter"
        self._max_step_tokens = max_step_tokens

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        super().allocate(rows, blocks)
        device, spec = self._device, self._spec
        self._inputs = InputBuffer(device, spec, rows, self._spare_block, self._max_step_tokens)
        # Outside the graphs' pool, where the next replay of any graph could overwrite them.
        self._logits = device.zeros([rows.max_logits, spec.vocab_size], torch.float32)
        if self.compiles_shapes:
            self._sampler.warm_up(self._logits)

    def run_eager(self, part: ForwardBatch) -> StepLogits:
        tokens = sum(chunk.length for chunk in part.chunks) or part.bucket.tokens
        self._inputs.stage(part.chunks, tokens)
        self._run(tokens, sum(chunk.logits for chunk in part.chunks) or 1)
        return StepLogits(self._logits)

    def capture(self, bucket: Bucket) -> TensorGraph:
        self._stage(ForwardBatch([], bucket))
        recording = self._device.record(partial(self._run, bucket.tokens))
        return TensorGraph(recording, self._stage, self._logits)

    def _stage(self, part: ForwardBatch) -> None:
        self._inputs.stage(part.chunks, part.bucket.tokens)

    def _run(self, tokens: int, logit_count: int | None = None) -> None:
        inputs = self._inputs.views(tokens)
        inputs = inputs._replace(logit_rows=inputs.logit_rows[:logit_count])
        ops = TritonOps(self._spec, self._caches, self._rope_tables, inputs, self._sampler.latest)
        logits = forward(ops, self._spec, self._weights)
        self._logits[: len(logits)].copy_(logits)
