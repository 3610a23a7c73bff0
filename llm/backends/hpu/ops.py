"""The decoder's ops with static shapes: no shape or branch depends on a tensor's values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llm.backends.hpu.attention import FlatAttention, PromptAttention, finite
from llm.backends.hpu.inputs import StaticInputs
from llm.backends.tensors.backend import Cache
from llm.backends.tensors.ops import TensorOps
from llm.models.rope import Rope
from llm.models.spec import LayerSpec, ModelSpec
from llm.models.weights import Experts, Linear


class StaticOps(TensorOps):
    def __init__(
        self,
        spec: ModelSpec,
        rope_tables: Mapping[Rope, Tensor],
        inputs: StaticInputs,
        attentions: Mapping[int | None, PromptAttention | FlatAttention],
    ) -> None:
        super().__init__(spec, inputs.tokens, inputs.logit_rows)
        self._places = inputs.places
        self._attentions = attentions
        self._rotations = {
            rope: table.index_select(0, inputs.positions) for rope, table in rope_tables.items()
        }

    def enter_layer(self, layer: LayerSpec, cache: Cache) -> None:
        """Code that looked these up by the layer's index would be compiled for every layer."""
        self._cache = cache
        self._rotation = self._rotations.get(layer.rope)
        self._attend = self._attentions[layer.window]

    def attention(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        q, k, v = self._heads(qkv, head_norms, self._rotation)
        for cache, new in zip(self._cache, (k, v), strict=True):
            cache.index_copy_(0, self._places, finite(new))
        return self._attend(q, k, v, self._cache, self._spec.attention_scale)

    def _mix(
        self, inputs: Tensor, experts: Experts[Linear], picked: Tensor, shares: Tensor
    ) -> Tensor:
        """Every expert runs on every token, since how many pick each one is data."""
        count = experts.spec.count
        shares = shares.new_zeros(len(inputs), count).scatter(1, picked, shares)
        x = self.linear(inputs, experts.stack.gate_up).view(len(inputs), count, -1)
        x = self._activate(x, self._spec.activation) * shares[..., None].to(inputs.dtype)
        downs = experts.stack.down.weight.view(count, self._spec.hidden, -1)
        return torch.bmm(x.transpose(0, 1), downs.mT).sum(0)
