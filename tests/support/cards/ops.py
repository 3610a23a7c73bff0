"""Runs single ops on the `cuda` back end's kernels, without a model around them."""

from functools import partial

import torch

from llm.backends.cuda.inputs import CudaContext, InputBuffer
from llm.backends.cuda.kernels.attention import tiling_for
from llm.backends.cuda.ops import KERNELS
from llm.backends.device import Device
from llm.backends.tensors.backend import TensorBackend
from llm.ops.context import KvPages
from llm.ops.rope import Rope, rotation
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import SlotTable
from llm.weights.specs import Linear, Matrix, Vector


def vector(values):
    return Vector(name=None, shape=tuple(values.shape), data=values.flatten())


def matrix(weight, bias=None, count=1, is_gated=False):
    return Matrix(
        inputs=weight.shape[1],
        outputs=len(weight) // count,
        layouts=(),
        count=count,
        is_gated=is_gated,
        data=Linear(weight, bias),
    )


def rope(pairs, distance=None):
    return Rope(pairs=pairs, distance=distance or pairs, frequencies=vector(torch.rand(2, pairs)))


class _CacheOnly(TensorBackend):
    name = "cache only"


class OpRig:
    """A cache for some states, and the contexts in which kernels and definitions use it."""

    def __init__(self, states, specs=(), *, pages=1, slots=4, length=64, dtype=torch.float32):
        self.pages, self._specs, self._dtype = pages, list(specs), dtype
        self._backend = _CacheOnly(Device(), list(states), dtype)
        self.layout = self._backend.cache_layout
        self.slots = SlotTable(slots, length, 1, self.layout.tables)
        self._backend.allocate(self.slots, pages)
        data = states[0].data
        storage = (data.keys if isinstance(data, KvPages) else data.cache).untyped_storage()
        self.cache = torch.empty(0, dtype=dtype).set_(storage).view(pages + 1, -1)

    def kernel_context(self, chunks, tokens, states=()):
        buffer = InputBuffer(
            Device(),
            self.slots,
            spare_page=self.pages,
            state_pages=self.layout.state_pages,
            most_tokens=tokens,
            tiling=partial(tiling_for, self._specs, self._dtype),
        )
        buffer.stage(ForwardBatch(chunks, Bucket(tokens), states), tokens)
        latest = torch.zeros(self.slots.count, dtype=torch.int32)
        return self._with_rotations(CudaContext(KERNELS, buffer.views(tokens), latest))

    def definition_context(self, chunks, states=()):
        batch = ForwardBatch(chunks, Bucket(0), states)
        return self._with_rotations(self._backend._eager_context(batch))

    def _with_rotations(self, context):
        ropes = [spec.rope for spec in self._specs if spec.rope]
        context.rotations = {each: rotation(context, each) for each in ropes}
        return context
