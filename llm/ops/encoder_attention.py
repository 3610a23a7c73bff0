"""Attention in both directions within each chunk, which is a whole input. It has no cache."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm.ops.context import EagerContext
from llm.ops.rope import Rope, rotate
from llm.ops.table import dynamic_op
from llm.weights.specs import Vector


@dataclass(frozen=True, kw_only=True)
class EncoderAttentionSpec:
    heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    radius: int | None = None  # A token sees only this many on each side of it.
    # [head, distance]: added to a score. The middle is for a key at the query's own position, and
    # later keys follow. It must cover the longest chunk.
    distance_bias: Vector | None = None

    @property
    def multiplications_per_key(self) -> int:
        return 2 * self.heads * self.head_dim


@dynamic_op
def encoder_attention(
    context: EagerContext, spec: EncoderAttentionSpec, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    queries, keys, values = (x.reshape(len(x), spec.heads, -1) for x in (queries, keys, values))
    if rope := spec.rope:
        rotation = context.rotations[rope]
        queries, keys = (rotate(x.float(), rope, rotation).to(x.dtype) for x in (queries, keys))
    results = []
    for _, rows in context.chunk_rows():
        q, k, v = (x[rows].transpose(0, 1)[None] for x in (queries, keys, values))
        bias = _score_bias(spec, q)
        attended = functional.scaled_dot_product_attention(q, k, v, bias, scale=spec.scale)
        results.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


def _score_bias(spec: EncoderAttentionSpec, queries: Tensor) -> Tensor | None:
    """What is added to one chunk's scores, as [query, key] or [head, query, key]."""
    if spec.radius is None and not spec.distance_bias:
        return None
    positions = torch.arange(queries.shape[2], device=queries.device)
    distances = positions - positions[:, None]
    if spec.distance_bias:
        table = spec.distance_bias.data.view(spec.heads, -1)
        bias: Tensor = table[:, table.shape[1] // 2 + distances].to(queries.dtype)
    else:
        bias = queries.new_zeros(distances.shape)
    if spec.radius is None:
        return bias
    return bias.masked_fill(distances.abs() > spec.radius, -torch.inf)
