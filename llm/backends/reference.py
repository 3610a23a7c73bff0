"""The `torch` back end: every op's own definition, which the others are checked against."""

from llm.backends.tensors.backend import DecoderBackend
from llm.backends.tensors.sampler import StepLogits
from llm.runner.graphs.buckets import ForwardBatch


class TorchBackend(DecoderBackend):
    name = "torch"

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        return StepLogits(self._decoder.forward(self._eager_context(batch)))
