"""Paged attention, for prompts and decoding alike.

A program takes one tile of a chunk's tokens and one KV head, whose query heads are rows of the
same matmul. In a small step the keys are split between programs, to keep the card busy.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.backends.tensors.backend import Cache
from llm.models.spec import ModelSpec
from llm.step import BLOCK_TOKENS

# A tile is its first token in the pass, its count of tokens, its first position, and where
# its row's blocks start in the list.
TILE_FIELDS = 4
_NO_WINDOW = 1 << 30
# Keys and values of this many bytes a head at once fit every card's shared memory.
_SPAN_BYTES = 16384


class Tiling(NamedTuple):
    rows: int
    tokens: int
    splits: int


def tiling_for(pass_tokens: int, spec: ModelSpec) -> Tiling:
    group = spec.heads // spec.kv_heads
    rows, splits = (16, 16) if pass_tokens <= 8 else (16, 4) if pass_tokens <= 64 else (64, 1)
    rows = max(rows, triton.next_power_of_2(group))
    return Tiling(rows, rows // group, splits)


def attend(
    qkv: Tensor, cache: Cache, tiles: Tensor, blocks: Tensor, window: int | None, spec: ModelSpec
) -> Tensor:
    """The cache already holds the pass's own keys. Rows that no tile covers are left unset."""
    tokens, heads, dim = len(qkv), spec.heads, spec.head_dim
    tiling, lanes = tiling_for(tokens, spec), max(16, triton.next_power_of_2(dim))
    parts = output = qkv.new_empty(tokens, heads * dim)
    log_totals = None
    if tiling.splits > 1:
        parts = qkv.new_empty(tokens * heads, tiling.splits, dim, dtype=torch.float32)
        log_totals = parts.new_empty(tokens * heads, tiling.splits)
    _attend[len(tiles) // TILE_FIELDS, spec.kv_heads, tiling.splits](
        *(qkv, *cache, tiles, blocks, parts, log_totals),
        spec.attention_scale * math.log2(math.e),
        WINDOW=min(window or _NO_WINDOW, _NO_WINDOW),
        HEADS=heads,
        KV_HEADS=spec.kv_heads,
        DIM=dim,
        LANES=lanes,
        ROWS=tiling.rows,
        SPLITS=tiling.splits,
        SPAN=min(64, max(16, _SPAN_BYTES // (lanes * qkv.dtype.itemsize))),
        BLOCK=BLOCK_TOKENS,
        num_stages=2,
    )
    if tiling.splits > 1:
        _merge[(tokens * heads,)](parts, log_totals, output, dim, lanes, tiling.splits)
    return output


@triton.jit
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    log2_scale: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, kv_head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 1)
    if count == 0:
        return
    start, row_blocks = tl.load(tile + 2), blocks + tl.load(tile + 3)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
    in_tile = rows // (HEADS // KV_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
    tokens = (tl.load(tile) + in_tile).to(tl.int64)
    is_real = (in_tile < count)[:, None] & (dims < DIM)
    query_starts = qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads) * DIM
    queries = tl.load(query_starts[:, None] + dims, is_real, 0)

    oldest = tl.maximum(start - WINDOW + 1, 0) // SPAN * SPAN
    share = tl.cdiv(start + count - oldest, SPAN * SPLITS) * SPAN
    begin = oldest + split * share
    end = tl.minimum(begin + share, start + count)

    # An online softmax. `best` starts finite, so that a span with nothing to see adds zero.
    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    attended = tl.zeros([ROWS, LANES], tl.float32)
    for at in range(begin, end, SPAN):
        positions = at + tl.arange(0, SPAN)
        block = tl.load(row_blocks + positions // BLOCK, positions < end, 0).to(tl.int64)
        places = (block * BLOCK + positions % BLOCK)[:, None]
        in_cache = (places * KV_HEADS + kv_head) * DIM + dims
        is_cached = (positions < end)[:, None] & (dims < DIM)
        span_keys = tl.load(keys + in_cache, is_cached, 0)
        span_values = tl.load(values + in_cache, is_cached, 0)

        scores = tl.dot(queries, tl.trans(span_keys), input_precision="ieee") * log2_scale
        distance = (start + in_tile)[:, None] - positions[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        weights = weights.to(span_values.dtype)
        attended = tl.dot(weights, span_values, attended * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    part = (tokens * HEADS + heads) * SPLITS + split
    tl.store(parts + part[:, None] * DIM + dims, attended / total[:, None], is_real)
    if SPLITS > 1:
        tl.store(log_totals + part, best + tl.log2(total), in_tile < count)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0), tl.arange(0, LANES)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    attended = tl.load(parts + splits[:, None] * DIM + dims[None, :], dims[None, :] < DIM, 0)
    merged = tl.sum(attended * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * DIM + dims, merged, dims < DIM)
