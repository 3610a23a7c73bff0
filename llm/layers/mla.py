"""Multi-head latent attention, which caches one small latent for all heads."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.attention import AttentionSpec, attention
from llm.ops.linear import head_linear, linear
from llm.ops.norm import Norm, rms_norm
from llm.ops.rows import split
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Attends in the latent space, as one KV head whose key is the RoPE part and then the latent.

    The matrices that would expand the latent into keys and values are applied to the queries and
    to the result instead. Prompts take that path too, so they give the same bits as decoding.
    """

    spec: AttentionSpec
    input: Matrix  # Gives the queries or their latent, then the key.
    query_norm: Norm | None
    query_up: Matrix | None  # Each head of the queries has its RoPE part first.
    key_up: Matrix  # For each head, from a query's other part to the latent space.
    value_up: Matrix  # For each head, from the latent space to a value.
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        key_dim, rope_dim = self.spec.state.key_dim, self.spec.state.key_dim - self.key_up.outputs
        projected = linear(context, x, self.input)
        queries, keys = split(context, projected, self.input.outputs - key_dim, key_dim)
        if self.query_norm and self.query_up:
            queries = linear(context, rms_norm(context, queries, self.query_norm), self.query_up)
        queries = head_linear(context, queries, self.key_up, passed=rope_dim)
        x = head_linear(context, attention(context, self.spec, queries, keys), self.value_up)
        return linear(context, x, self.output, onto, scale)
