"""Attention and experts in the plainest way: one chunk, or one expert, at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llm.backends.reference.paged import PagedStep
from llm.backends.tensors.backend import Cache
from llm.backends.tensors.ops import TensorOps
from llm.models.rope import Rope
from llm.models.spec import ModelSpec
from llm.models.weights import Experts, Linear


class ReferenceOps(TensorOps):
    def __init__(
        self,
        spec: ModelSpec,
        caches: list[Cache],
        rope_tables: Mapping[Rope, Tensor],
        step: PagedStep,
    ) -> None:
        super().__init__(spec, step.tokens, step.logit_rows)
        self._caches = caches
        self._step = step
        self._rotations = {rope: table[step.positions] for rope, table in rope_tables.items()}

    def attention(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        spec, layer_spec = self._spec, self._spec.layers[layer]
        new = self._heads(qkv, head_norms, self._rotations.get(layer_spec.rope))
        cache = self._caches[layer]
        return self._step.attend(new, cache, spec.attention_scale, layer_spec.window).flatten(1)

    def _mix(
        self, inputs: Tensor, experts: Experts[Linear], picked: Tensor, shares: Tensor
    ) -> Tensor:
        gate_ups = experts.stack.gate_up.weight.chunk(experts.spec.count)
        downs = experts.stack.down.weight.chunk(experts.spec.count)
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in sorted(set(picked.flatten().tolist())):
            tokens, ranks = torch.where(picked == expert)
            x = self.gated(inputs[tokens], Linear(gate_ups[expert]), self._spec.activation)
            total[tokens] += self.linear(x, Linear(downs[expert])) * shares[tokens, ranks, None]
        return total
