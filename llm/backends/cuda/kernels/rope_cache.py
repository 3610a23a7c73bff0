"""Norms and rotates each head, leaving queries in place and writing the rest to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from llm.backends.tensors.backend import Cache
from llm.models.spec import ModelSpec

_HEADS_AT_ONCE = 8


def rope_and_cache(
    qkv: Tensor,
    cache: Cache,
    positions: Tensor,
    places: Tensor,
    rope_table: Tensor | None,
    head_norms: Tensor | None,
    spec: ModelSpec,
) -> None:
    grid = (len(qkv), triton.cdiv(spec.heads + spec.kv_heads, _HEADS_AT_ONCE))
    _rope_and_cache[grid](
        *(qkv, *cache, positions, places, rope_table, head_norms, spec.norm_epsilon),
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        DIM=spec.head_dim,
        LANES=triton.next_power_of_2(spec.head_dim),
        HALF=0 if rope_table is None else rope_table.shape[1] // 2,
        AT_ONCE=_HEADS_AT_ONCE,
    )


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    rope_table: tl.tensor,
    head_norms: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    HALF: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dims = tl.arange(0, LANES)[None, :]
    is_real = (heads < HEADS + KV_HEADS) & (dims < DIM)
    is_key = is_real & (heads >= HEADS)
    head_starts = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM

    # RoPE turns each of a head's first HALF dimensions with the one HALF further on.
    partner_dims = tl.where(dims < HALF, dims + HALF, dims - HALF)
    own = tl.load(head_starts + dims, is_real, 0).to(tl.float32)
    partner = tl.load(head_starts + partner_dims, is_real, 0).to(tl.float32)
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + epsilon)[:, None]
        norm = head_norms + tl.where(heads >= HEADS, DIM, 0)
        own *= scale * tl.load(norm + dims, is_real, 0)
        partner *= scale * tl.load(norm + partner_dims, is_real, 0)
    if rope_table is not None:
        cosines = rope_table + tl.load(positions + token) * 2 * HALF + dims % HALF
        cos, sin = tl.load(cosines, dims < 2 * HALF, 1), tl.load(cosines + HALF, dims < 2 * HALF, 0)
        own = own * cos + partner * tl.where(dims < HALF, -sin, sin)

    tl.debug_barrier()  # No thread overwrites a query that another has yet to read.
    tl.store(head_starts + dims, own, is_real & (heads < HEADS))
    in_cache = (tl.load(places + token).to(tl.int64) * KV_HEADS + heads - HEADS) * DIM + dims
    tl.store(keys + in_cache, own, is_key)
    tl.store(values + in_cache, tl.load(head_starts + KV_HEADS * DIM + dims, is_key), is_key)
