"""Causal attention over the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm.cache.specs import KvState
from llm.media import Positions
from llm.ops.context import EagerContext, TensorContext
from llm.ops.norm import normalized
from llm.ops.rope import Rope, rotate
from llm.ops.table import dynamic_op
from llm.weights.specs import Vector

# Queries are taken a few at a time, so that the scores never outgrow this, whatever the context.
_MOST_SCORES = 1 << 24


@dataclass(frozen=True, kw_only=True)
class QueryScaling:
    """Multiplies a query by 1 + strength * log(1 + (position + offset) // period)."""

    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    state: KvState
    scale: float
    rope: Rope | None = None
    # Each normalizes the last dimensions of every head, as many as it has weights, before RoPE.
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    value_norm: Vector | None = None
    norm_epsilon: float = 0.0
    query_scaling: QueryScaling | None = None
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    sinks: Vector | None = None  # For each head, a score that joins the softmax without a value.
    sees_whole_images: bool = False  # An image's tokens see its later ones too.

    @property
    def multiplications_per_key(self) -> int:
        return self.heads * (self.state.key_dim + self.state.value_dim)


@dynamic_op
def attention(
    context: EagerContext,
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
) -> Tensor:
    """Normalizes and rotates the heads, caches the keys and values, and attends to the cache.

    A layer that reads an earlier layer's cache passes no keys. MLA passes no values.
    """
    queries, keys, values = prepare_heads(context, spec, queries, keys, values)
    sinks = spec.sinks.data if spec.sinks else None
    new = (queries, keys, values)
    ends = context.media.last_visible if spec.sees_whole_images else None
    return attend(context, spec.state, new, spec.scale, spec.soft_cap, sinks, ends).flatten(1)


def prepare_heads(
    context: TensorContext,
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Applies the norms, RoPE and the query scaling. Each result is [token, head, dim]."""
    state, dtype = spec.state, queries.dtype

    def prepare(x: Tensor, count: int, norm: Vector | None, rope: Rope | None) -> Tensor:
        heads = x.reshape(len(x), count, -1).float()
        if norm:
            kept = heads.shape[-1] - len(norm.data)
            normed = normalized(heads[..., kept:], spec.norm_epsilon) * norm.data
            heads = torch.cat([heads[..., :kept], normed], dim=-1) if kept else normed
        return rotate(heads, rope, context.rotations[rope]) if rope else heads

    queries = prepare(queries, spec.heads, spec.query_norm, spec.rope)
    if scaling := spec.query_scaling:
        periods = ((context.inputs.positions + scaling.offset) // scaling.period).float()
        queries = queries * (1 + scaling.strength * periods.log1p())[:, None, None]
    if keys is not None:
        keys = prepare(keys, state.kv_heads, spec.key_norm, spec.rope).to(dtype)
    if values is not None:
        values = prepare(values, state.kv_heads, spec.value_norm, None).to(dtype)
    return queries.to(dtype), keys, values


def attend(
    context: EagerContext,
    state: KvState,
    new: tuple[Tensor, Tensor | None, Tensor | None],
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    last_visible: Positions | None = None,
) -> Tensor:
    """`new` is the step's queries, keys and values. They and the result are [token, head, dim]."""
    queries, cache, window = new[0], state.data, state.window
    results = []
    for chunk, rows in context.chunk_rows():
        first = max(0, window.first_visible(chunk.start)) if window else 0
        pages, indices = context.slot_mapping(cache.table, chunk, first)
        for cached, given in zip((cache.keys, cache.values), new[1:], strict=True):
            if given is not None:
                cached[pages[-chunk.length :], indices[-chunk.length :]] = given[rows]
        keys, values = cache.keys[pages, indices], cache.values[pages, indices]
        key_positions = first + torch.arange(len(keys), device=keys.device)
        at_once = max(1, _MOST_SCORES // (queries.shape[1] * len(keys)))
        pieces = torch.split(queries[rows], at_once)
        own = key_positions[-chunk.length :, None]
        lasts = own if last_visible is None else own.new_tensor(last_visible[rows, None])
        positions, ends = torch.split(own, at_once), torch.split(lasts, at_once)
        for piece, position, last in zip(pieces, positions, ends, strict=True):
            is_visible = key_positions <= last
            if window:
                is_visible &= key_positions >= window.first_visible(position)
            results.append(_weigh_values(piece, keys, values, is_visible, scale, soft_cap, sinks))
    return torch.cat(results)


def _weigh_values(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    is_visible: Tensor,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (each.transpose(0, 1) for each in (queries, keys, values))
    if not soft_cap and sinks is None and k.shape == v.shape:
        fused = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_visible, scale=scale, enable_gqa=True
        )
        return fused[0].transpose(0, 1)
    # The heads that share a KV head are rows of one matmul, so keys are never repeated.
    scores = (q.reshape(len(k), -1, q.shape[-1]) @ k.mT).float().view(*q.shape[:2], -1) * scale
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    scores = scores.masked_fill(~is_visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.float()[:, None, None])
    weights = (scores - log_total).exp().to(v.dtype).view(len(k), -1, len(keys))
    return (weights @ v).view(*q.shape[:2], -1).transpose(0, 1)
