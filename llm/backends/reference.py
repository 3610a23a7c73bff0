"""The `torch` back end: every op's own definition, which the others are checked against."""

from llm.backends.tensors.backend import DecoderBackend
from llm.backends.tensors.sampler import StepLogits
from llm.backends.tensors.tower import TensorTowerRunner
from llm.layers.tower import Tower
from llm.runner.graphs.buckets import ForwardBatch


class TorchBackend(DecoderBackend):
    name = "torch"

    def run_eager(self, batch: ForwardBatch) -> StepLogits:
        context = self._eager_context(batch)
        context.media = batch.media
        return StepLogits(self._decoder.forward(context))

    def add_tower(self, tower: Tower) -> TensorTowerRunner:
        self._decoder = tower.feeding(self._decoder)
        return TensorTowerRunner(tower, self._device, self._dtype)
