"""The decoder's ops in plain tensor code. Each back end adds attention and experts."""

import torch
from torch import Tensor
from torch.nn import functional

from llm.models.spec import Activation, ModelSpec
from llm.models.weights import Experts, Linear


class TensorOps:
    """No shape here depends on a tensor's values."""

    def __init__(self, spec: ModelSpec, tokens: Tensor, logit_rows: Tensor) -> None:
        self._spec = spec
        self._tokens = tokens
        self._logit_rows = logit_rows

    def embed(self, table: Linear, scale: float) -> Tensor:
        return _scaled(table.weight.index_select(0, self._tokens), scale)

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(hidden.float(), [len(weight)], weight, epsilon).to(hidden.dtype)

    def linear(self, inputs: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(inputs, matrix.weight, matrix.bias)

    def gated(self, inputs: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        return self._activate(self.linear(inputs, gate_up), activation)

    def add_linear(self, hidden: Tensor, inputs: Tensor, matrix: Linear, scale: float) -> Tensor:
        return hidden + _scaled(self.linear(inputs, matrix), scale)

    def add_rms_norm(
        self, hidden: Tensor, inputs: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        return hidden + self.rms_norm(inputs, weight, epsilon)

    def add_experts(
        self, hidden: Tensor, inputs: Tensor, experts: Experts[Linear], scale: float
    ) -> Tensor:
        shares = self.linear(inputs, experts.router).float().softmax(-1)
        shares, picked = shares.topk(experts.spec.active)
        if experts.spec.normalized:
            shares = shares / shares.sum(-1, keepdim=True)
        return hidden + _scaled(self._mix(inputs, experts, picked, shares), scale).to(hidden.dtype)

    def logit_rows(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self._logit_rows)

    def logits(self, inputs: Tensor, head: Linear, scale: float) -> Tensor:
        return _scaled(self.linear(inputs, head).float(), scale)

    def _mix(
        self, inputs: Tensor, experts: Experts[Linear], picked: Tensor, shares: Tensor
    ) -> Tensor:
        """Each token's picked experts, weighted by their shares. Those two are [token, rank]."""
        raise NotImplementedError

    def _activate(self, gates_and_ups: Tensor, activation: Activation) -> Tensor:
        gate, up = gates_and_ups.chunk(2, dim=-1)
        if activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def _heads(
        self, qkv: Tensor, head_norms: Tensor | None, rotation: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [token, head, dim]. `rotation` is each token's RoPE."""
        spec = self._spec
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if head_norms is not None:
            query_norm, key_norm = head_norms.chunk(2)
            q = self.rms_norm(q, query_norm, spec.norm_epsilon)
            k = self.rms_norm(k, key_norm, spec.norm_epsilon)
        return (q, k, v) if rotation is None else (_rotate(q, rotation), _rotate(k, rotation), v)


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    width = rotation.shape[-1]
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    first, second = heads[..., :width].chunk(2, dim=-1)
    parts = [first * cos - second * sin, second * cos + first * sin]
    if width < heads.shape[-1]:
        parts.append(heads[..., width:].float())
    return torch.cat(parts, dim=-1).to(heads.dtype)
