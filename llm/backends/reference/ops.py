"""The decoder's ops in plain tensor code."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from llm.backends.reference.paged import PagedStep
from llm.models.rope import Rope
from llm.models.spec import Activation, ModelSpec
from llm.models.weights import Experts, Linear


class TorchOps:
    """A matrix is a list of linears: one, or one for each expert."""

    def __init__(
        self,
        spec: ModelSpec,
        caches: list[tuple[Tensor, Tensor]],
        rope_tables: Mapping[Rope, Tensor],
        step: PagedStep,
    ) -> None:
        self._spec = spec
        self._caches = caches
        self._step = step
        self._rotations = {rope: table[step.positions, None] for rope, table in rope_tables.items()}

    def embed(self, table: list[Linear], scale: float) -> Tensor:
        return table[0].weight[self._step.tokens] * scale

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(hidden.float(), [len(weight)], weight, epsilon).to(hidden.dtype)

    def linear(self, inputs: Tensor, matrix: list[Linear]) -> Tensor:
        return functional.linear(inputs, *matrix[0])

    def gated(self, inputs: Tensor, gate_up: list[Linear], activation: Activation) -> Tensor:
        gate, up = self.linear(inputs, gate_up).chunk(2, dim=-1)
        if activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def add_linear(
        self, hidden: Tensor, inputs: Tensor, matrix: list[Linear], scale: float
    ) -> Tensor:
        return hidden + self.linear(inputs, matrix) * scale

    def add_rms_norm(
        self, hidden: Tensor, inputs: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        return hidden + self.rms_norm(inputs, weight, epsilon)

    def add_experts(
        self, hidden: Tensor, inputs: Tensor, experts: Experts[list[Linear]], scale: float
    ) -> Tensor:
        shares = self.linear(inputs, experts.router).float().softmax(-1)
        shares, picked = shares.topk(experts.spec.active)
        if experts.spec.normalized:
            shares /= shares.sum(-1, keepdim=True)
        total = torch.zeros(hidden.shape)
        for expert in sorted(set(picked.flatten().tolist())):
            tokens, ranks = torch.where(picked == expert)
            x = self.gated(inputs[tokens], [experts.stack.gate_up[expert]], self._spec.activation)
            x = self.linear(x, [experts.stack.down[expert]])
            total[tokens] += x * shares[tokens, ranks, None]
        return hidden + (total * scale).to(hidden.dtype)

    def attention(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        spec, layer_spec = self._spec, self._spec.layers[layer]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if head_norms is not None:
            query_norm, key_norm = head_norms.chunk(2)
            q = self.rms_norm(q, query_norm, spec.norm_epsilon)
            k = self.rms_norm(k, key_norm, spec.norm_epsilon)
        new = (self._rotate(q, layer_spec.rope), self._rotate(k, layer_spec.rope), v)
        cache = self._caches[layer]
        return self._step.attend(new, cache, spec.attention_scale, layer_spec.window).flatten(1)

    def logit_rows(self, hidden: Tensor) -> Tensor:
        return hidden[self._step.logit_rows]

    def logits(self, inputs: Tensor, head: list[Linear], scale: float) -> Tensor:
        return self.linear(inputs, head).float() * scale

    def _rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        cos, sin = self._rotations[rope].tensor_split(2, dim=-1)
        first, second, rest = heads.tensor_split([rope.width // 2, rope.width], dim=-1)
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return torch.cat(parts, dim=-1).to(heads.dtype)
