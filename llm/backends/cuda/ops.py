"""The decoder's ops on cuBLAS and Triton."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llm.backends.cuda.inputs import PassInputs
from llm.backends.cuda.kernels.attention import attend
from llm.backends.cuda.kernels.experts import multiply_picks
from llm.backends.cuda.kernels.rope_cache import rope_and_cache
from llm.backends.cuda.kernels.rowwise import activate, rms_norm
from llm.backends.tensors.backend import Cache
from llm.backends.tensors.ops import TensorOps
from llm.models.rope import Rope
from llm.models.spec import Activation, ModelSpec
from llm.models.weights import Experts, Linear
from llm.step import PENDING


class TritonOps(TensorOps):
    def __init__(
        self,
        spec: ModelSpec,
        caches: list[Cache],
        rope_tables: Mapping[Rope, Tensor],
        inputs: PassInputs,
        latest_tokens: Tensor,
    ) -> None:
        latest = latest_tokens.index_select(0, inputs.token_rows)
        tokens = torch.where(inputs.tokens == PENDING, latest, inputs.tokens)
        super().__init__(spec, tokens, inputs.logit_rows)
        self._caches = caches
        self._rope_tables = rope_tables
        self._inputs = inputs

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rms_norm(hidden, weight, epsilon)

    def add_linear(self, hidden: Tensor, inputs: Tensor, matrix: Linear, scale: float) -> Tensor:
        if matrix.bias is not None:
            hidden.add_(matrix.bias, alpha=scale)
        return hidden.addmm_(inputs, matrix.weight.T, alpha=scale)

    def attention(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        spec, inputs, cache = self._spec, self._inputs, self._caches[layer]
        rope_table = self._rope_tables.get(spec.layers[layer].rope)
        rope_and_cache(qkv, cache, inputs.positions, inputs.places, rope_table, head_norms, spec)
        return attend(qkv, cache, inputs.tiles, inputs.blocks, spec.layers[layer].window, spec)

    def _activate(self, gates_and_ups: Tensor, activation: Activation) -> Tensor:
        return activate(gates_and_ups, activation)

    def _mix(
        self, inputs: Tensor, experts: Experts[Linear], picked: Tensor, shares: Tensor
    ) -> Tensor:
        picks = picked.flatten()
        # `bincount` would wait for the host, to learn its own length.
        counts = picks.new_zeros(experts.spec.count).scatter_add_(0, picks, torch.ones_like(picks))
        order = picks.argsort()
        x = multiply_picks(inputs, experts.stack.gate_up.weight, order, counts)
        x = self._activate(x, self._spec.activation)
        x = multiply_picks(x, experts.stack.down.weight, order, counts)
        return (x.view(*picked.shape, -1) * shares[..., None]).sum(1)
