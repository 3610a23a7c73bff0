"""Normalizes and rotates each head, and writes the keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.inputs import BatchInputs
from llm.backends.cuda.kernels.rowwise import RUN, row_stride
from llm.ops.attention import AttentionSpec
from llm.step import PAGE_TOKENS
from llm.weights.specs import Vector

_MOST_HEADS_AT_ONCE = 8


def prepare_and_cache(
    batch: BatchInputs,
    spec: AttentionSpec,
    rotations: Tensor | None,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
) -> Tensor:
    """Returns the prepared queries. No input is overwritten, since keys may be values too."""
    state, cache, rope, scaling = spec.state, spec.state.data, spec.rope, spec.query_scaling
    output = queries.new_empty(queries.shape)
    lanes = triton.next_power_of_2(max(state.key_dim, state.value_dim))
    at_once = min(max(1, RUN // lanes), _MOST_HEADS_AT_ONCE)
    query_programs = triton.cdiv(spec.heads, at_once)
    key_programs = 0 if keys is None else triton.cdiv(state.kv_heads, at_once)
    _prepare_and_cache[len(queries), query_programs + key_programs](
        queries,
        keys,
        values,
        output,
        cache.keys,
        cache.values,
        batch.positions,
        batch.token_pages,
        batch.pages,
        cache.table,
        rotations,
        query_norm=spec.query_norm and spec.query_norm.data,
        key_norm=spec.key_norm and spec.key_norm.data,
        value_norm=spec.value_norm and spec.value_norm.data,
        epsilon=spec.norm_epsilon,
        QUERY_STRIDE=row_stride(queries),
        KEY_STRIDE=row_stride(keys),
        VALUE_STRIDE=row_stride(values),
        PAGE_STRIDE=cache.keys.stride(0),
        PAGE_TOKENS=PAGE_TOKENS,
        HEADS=spec.heads,
        KV_HEADS=state.kv_heads,
        KEY_DIM=state.key_dim,
        VALUE_DIM=state.value_dim,
        QUERY_NORMED=_width(spec.query_norm),
        KEY_NORMED=_width(spec.key_norm),
        VALUE_NORMED=_width(spec.value_norm),
        PAIRS=rope.pairs if rope else 0,
        DISTANCE=rope.distance if rope else 0,
        SCALING_STRENGTH=scaling.strength if scaling else None,
        SCALING_PERIOD=scaling.period if scaling else None,
        SCALING_OFFSET=scaling.offset if scaling else None,
        LANES=lanes,
        AT_ONCE=at_once,
        QUERY_PROGRAMS=query_programs,
    )
    return output


def _width(norm: Vector | None) -> int:
    return len(norm.data) if norm else 0


@triton.jit(do_not_specialize=["table"])
def _prepare_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    positions: tl.tensor,
    token_pages: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    epsilon: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_NORMED: tl.constexpr,
    KEY_NORMED: tl.constexpr,
    VALUE_NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    SCALING_STRENGTH: tl.constexpr,
    SCALING_PERIOD: tl.constexpr,
    SCALING_OFFSET: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    QUERY_PROGRAMS: tl.constexpr,
) -> None:
    token, program = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, dims = tl.load(positions + token), tl.arange(0, LANES)[None, :]
    rotation = rotations + token * 2 * PAIRS if PAIRS else None
    if program < QUERY_PROGRAMS:
        heads = (program * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
        is_real = (heads < HEADS) & (dims < KEY_DIM)
        starts = queries + token * QUERY_STRIDE + heads * KEY_DIM
        x = _prepare(
            starts, is_real, query_norm, epsilon, rotation, KEY_DIM, QUERY_NORMED, PAIRS, DISTANCE
        )
        if SCALING_PERIOD is not None:
            periods = ((position + SCALING_OFFSET) // SCALING_PERIOD).to(tl.float32)
            x *= 1 + SCALING_STRENGTH * tl.log(1 + periods)
        tl.store(output + (token * HEADS + heads) * KEY_DIM + dims, x, is_real)
    elif keys is not None:
        heads = ((program - QUERY_PROGRAMS) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
        page = tl.load(pages + tl.load(token_pages + token) + table).to(tl.int64) * PAGE_STRIDE
        in_page = position % PAGE_TOKENS * KV_HEADS + heads
        is_real = (heads < KV_HEADS) & (dims < KEY_DIM)
        starts = keys + token * KEY_STRIDE + heads * KEY_DIM
        x = _prepare(
            starts, is_real, key_norm, epsilon, rotation, KEY_DIM, KEY_NORMED, PAIRS, DISTANCE
        )
        tl.store(cached_keys + page + in_page * KEY_DIM + dims, x, is_real)
        if values is not None:
            is_real = (heads < KV_HEADS) & (dims < VALUE_DIM)
            starts = values + token * VALUE_STRIDE + heads * VALUE_DIM
            x = _prepare(starts, is_real, value_norm, epsilon, None, VALUE_DIM, VALUE_NORMED, 0, 0)
            tl.store(cached_values + page + in_page * VALUE_DIM + dims, x, is_real)


@triton.jit
def _prepare(
    starts: tl.tensor,
    is_real: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> tl.tensor:
    """Loads some heads, normalizes the last NORMED dimensions of each, and applies RoPE."""
    dims = tl.arange(0, is_real.shape[1])[None, :]
    x = tl.load(starts + dims, is_real, 0).to(tl.float32)
    if NORMED:
        in_norm = dims - (DIM - NORMED)
        scale = tl.rsqrt(tl.sum(tl.where(in_norm >= 0, x * x, 0), 1) / NORMED + epsilon)[:, None]
        weight = tl.load(norm + in_norm, (in_norm >= 0) & (dims < DIM), 0)
        x = tl.where(in_norm >= 0, x * scale * weight, x)
    if PAIRS:
        is_first = dims < PAIRS
        is_turned = is_first | ((dims >= DISTANCE) & (dims < DISTANCE + PAIRS))
        partner_dims = tl.where(is_first, dims + DISTANCE, dims - DISTANCE)
        partner = tl.load(starts + partner_dims, is_real & is_turned, 0).to(tl.float32)
        if NORMED:
            in_norm = partner_dims - (DIM - NORMED)
            weight = tl.load(norm + in_norm, is_turned & (in_norm >= 0), 0)
            partner = tl.where(in_norm >= 0, partner * scale * weight, partner)
        cosines = rotation + tl.where(is_first, dims, partner_dims)
        cos, sin = tl.load(cosines, is_turned, 1), tl.load(cosines + PAIRS, is_turned, 0)
        x = x * cos + partner * tl.where(is_first, -sin, sin)
    return x
