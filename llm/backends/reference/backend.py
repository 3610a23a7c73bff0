"""Runs the decoder eagerly, in torch."""

from llm.backends.reference.ops import ReferenceOps
from llm.backends.reference.paged import PagedStep
from llm.backends.tensors.backend import DecoderBackend
from llm.backends.tensors.sampler import StepLogits
from llm.models.decoder import forward
from llm.runner.graphs.buckets import ForwardBatch


class TorchBackend(DecoderBackend):
    name = "torch"

    def run_eager(self, part: ForwardBatch) -> StepLogits:
        step = PagedStep(self._device, self._rows, part.chunks)
        ops = ReferenceOps(self._spec, self._caches, self._rope_tables, step)
        return StepLogits(forward(ops, self._spec, self._weights))
