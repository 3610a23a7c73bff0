"""Paged attention, for prompts and decoding alike.

A tile's tokens and one KV head's query heads are the rows of a matmul. A program takes all those
rows, or a block of them where they are many, as in MLA. Short and long tiles (`tiles.py`) have a
launch each, so a decoding row never pays for a prompt's block of rows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.inputs import BatchInputs
from llm.backends.cuda.tiles import (
    MERGE_FIELDS,
    MOST_SPLITS,
    SMALL_STEP_TOKENS,
    TILE_FIELDS,
    Tiling,
)
from llm.ops.attention import AttentionSpec
from llm.step import PAGE_TOKENS

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
# `tl.dot` takes no smaller side than this.
_LEAST_SIDE = 16
# With a block of queries and a span of keys of these sizes, a program fits any card.
_BLOCK_BYTES = 32768
_SPAN_BYTES = 16384
# Beyond this many sums, a program has eight warps, so that the sums stay in registers.
_SUMS_FOR_FOUR_WARPS = 8192


def tiling_for(specs: list[AttentionSpec], dtype: torch.dtype, step_tokens: int) -> Tiling:
    """All layers share the lists of tiles, which are large enough to fill any layer's block."""
    is_long = step_tokens > SMALL_STEP_TOKENS
    tokens = max([1, *(_block_rows(spec, dtype, is_long) // _group(spec) for spec in specs)])
    if is_long:
        return Tiling(short_tokens=1, long_tokens=tokens)
    return Tiling(short_tokens=tokens, long_tokens=0)


def attend(batch: BatchInputs, spec: AttentionSpec, queries: Tensor) -> Tensor:
    """Attends to a cache that already holds the batch's own keys. Padding rows are left unset."""
    heads, dim, tile_tokens = spec.heads, spec.state.value_dim, batch.tiling.short_tokens
    output = queries.new_empty(len(queries), heads * dim)
    if batch.tiling.long_tokens:
        _attend_tiles(batch, spec, queries, output, parts=None, log_totals=None)
    # What each share of a split tile attended to, as [tile, token, head].
    count = len(batch.short_tiles) // TILE_FIELDS * tile_tokens * heads
    parts = queries.new_empty(count, dim, dtype=torch.float32)
    log_totals = parts.new_empty(count)
    _attend_tiles(batch, spec, queries, output, parts, log_totals)
    _merge[len(batch.merges) // MERGE_FIELDS, heads](
        batch.merges,
        batch.short_tiles,
        parts,
        log_totals,
        output,
        tile_tokens,
        MERGE_FIELDS=MERGE_FIELDS,
        TILE_FIELDS=TILE_FIELDS,
        HEADS=heads,
        DIM=dim,
        LANES=_lanes(dim),
        MOST_SPLITS=MOST_SPLITS,
    )
    return output


def _attend_tiles(
    batch: BatchInputs,
    spec: AttentionSpec,
    queries: Tensor,
    output: Tensor,
    parts: Tensor | None,
    log_totals: Tensor | None,
) -> None:
    """Runs the short tiles, or without `parts` the long ones, which are never split."""
    state, cache, window = spec.state, spec.state.data, spec.state.window
    is_long, value_dim = parts is None, state.value_dim
    tiles = batch.long_tiles if is_long else batch.short_tiles
    tile_tokens = batch.tiling.long_tokens if is_long else batch.tiling.short_tokens
    rows = _block_rows(spec, queries.dtype, is_long)
    blocks = triton.cdiv(tile_tokens * _group(spec), rows)
    head_bytes = _head_bytes(spec, queries.dtype)
    span = min(64, max(_LEAST_SIDE, _SPAN_BYTES // head_bytes))
    _attend[len(tiles) // TILE_FIELDS * blocks, state.kv_heads](
        queries,
        cache.keys,
        cache.values,
        tiles,
        batch.pages,
        cache.table,
        spec.sinks and spec.sinks.data,
        output,
        parts,
        log_totals,
        tile_tokens,
        SCALE=spec.scale,
        SOFT_CAP=spec.soft_cap or None,
        WINDOW=min(window.size, _NO_WINDOW) if window else _NO_WINDOW,
        IS_CHUNKED=bool(window and window.is_chunked),
        GROUP=_group(spec),
        KV_HEADS=state.kv_heads,
        KEY_DIM=state.key_dim,
        OWN_DIM=_own_dim(spec),
        OWN_LANES=_lanes(_own_dim(spec)),
        VALUE_DIM=value_dim,
        VALUE_LANES=_lanes(value_dim),
        TILE_FIELDS=TILE_FIELDS,
        TABLES=batch.tables,
        PAGE_STRIDE=cache.keys.stride(0),
        PAGE_TOKENS=PAGE_TOKENS,
        BLOCKS=blocks,
        ROWS=rows,
        SPAN=span,
        num_stages=2 if span * head_bytes <= _SPAN_BYTES else 1,
        num_warps=4 if rows * _lanes(value_dim) <= _SUMS_FOR_FOUR_WARPS else 8,
    )


def _group(spec: AttentionSpec) -> int:
    return spec.heads // spec.state.kv_heads


def _own_dim(spec: AttentionSpec) -> int:
    """How many of a key's dimensions are not its value's too."""
    state = spec.state
    return state.key_dim - state.value_dim if state.values_in_keys else state.key_dim


def _lanes(dim: int) -> int:
    return max(_LEAST_SIDE, int(triton.next_power_of_2(dim)))


def _head_bytes(spec: AttentionSpec, dtype: torch.dtype) -> int:
    return _lanes(max(_own_dim(spec), spec.state.value_dim)) * dtype.itemsize


def _block_rows(spec: AttentionSpec, dtype: torch.dtype, is_long: bool) -> int:
    wanted = 64 if is_long else _lanes(_group(spec))
    return max(_LEAST_SIDE, min(wanted, 64, _BLOCK_BYTES // _head_bytes(spec, dtype)))


@triton.jit(do_not_specialize=["table", "tile_tokens"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    tile_tokens: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    OWN_DIM: tl.constexpr,
    OWN_LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    TABLES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) // BLOCKS * TILE_FIELDS
    first_row, count = tl.program_id(0) % BLOCKS * ROWS, tl.load(tile + 1)
    if first_row >= count * GROUP:
        return
    kv_head, split, splits = tl.program_id(1), tl.load(tile + 4), tl.load(tile + 5)
    start, own_pages = tl.load(tile + 2), pages + tl.load(tile + 3) + table
    rows = first_row + tl.arange(0, ROWS)
    in_tile, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    token_heads = (tl.load(tile) + in_tile).to(tl.int64) * (KV_HEADS * GROUP) + heads
    own_dims, value_dims = tl.arange(0, OWN_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    is_row = (in_tile < count)[:, None]
    query_starts = queries + token_heads[:, None] * KEY_DIM
    own_queries = tl.load(query_starts + own_dims, is_row & (own_dims < OWN_DIM), 0)
    # In MLA the rest of a key is its value, which is loaded once for both uses.
    VALUES_IN_KEYS: tl.constexpr = OWN_DIM < KEY_DIM
    VALUE_STRIDE: tl.constexpr = KEY_DIM if VALUES_IN_KEYS else VALUE_DIM
    is_output = is_row & (value_dims < VALUE_DIM)
    if VALUES_IN_KEYS:
        latent_queries = tl.load(query_starts + OWN_DIM + value_dims, is_output, 0)

    newest = (start + in_tile)[:, None]
    if IS_CHUNKED:
        oldest, tile_oldest = newest // WINDOW * WINDOW, start // WINDOW * WINDOW
    else:
        oldest, tile_oldest = newest - WINDOW + 1, tl.maximum(start - WINDOW + 1, 0)
    aligned = tile_oldest // SPAN * SPAN
    share = tl.cdiv(start + count - aligned, SPAN * splits) * SPAN
    begin = aligned + split * share
    end = tl.minimum(begin + share, start + count)

    # An online softmax in base 2. `best` starts finite, so a span with nothing to see adds zero.
    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, best)
        total = tl.where(split == 0, 1, total)
    attended = tl.full([ROWS, VALUE_LANES], 0, tl.float32)
    for at in range(begin, end, SPAN):
        positions = at + tl.arange(0, SPAN)
        # What no token of the tile sees may be NaN, which a weight of zero would not hide.
        is_seen = (positions >= tile_oldest) & (positions < end)
        page = tl.load(own_pages + positions // PAGE_TOKENS * TABLES, is_seen, 0)
        page_starts = page.to(tl.int64)[:, None] * PAGE_STRIDE
        in_page = (positions % PAGE_TOKENS * KV_HEADS + kv_head)[:, None]
        key_starts = keys + page_starts + in_page * KEY_DIM
        value_starts = values + page_starts + in_page * VALUE_STRIDE
        span_keys = tl.load(key_starts + own_dims, is_seen[:, None] & (own_dims < OWN_DIM), 0)
        is_value = is_seen[:, None] & (value_dims < VALUE_DIM)
        span_values = tl.load(value_starts + value_dims, is_value, 0)

        scores = tl.dot(own_queries, tl.trans(span_keys), input_precision="ieee")
        if VALUES_IN_KEYS:
            scores = tl.dot(latent_queries, tl.trans(span_values), scores, input_precision="ieee")
        if SOFT_CAP is None:
            scores *= SCALE * _LOG2_E
        else:
            # tanh(x) is 2 sigmoid(2x) - 1.
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP * _LOG2_E)
        is_visible = (positions[None, :] >= oldest) & (positions[None, :] <= newest)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        weights = weights.to(span_values.dtype)
        attended = tl.dot(weights, span_values, attended * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    attended /= total[:, None]
    if parts is None or splits == 1:
        tl.store(output + token_heads[:, None] * VALUE_DIM + value_dims, attended, is_output)
    else:
        part = (tl.program_id(0) // BLOCKS * tile_tokens + in_tile) * (KV_HEADS * GROUP) + heads
        tl.store(parts + part[:, None] * VALUE_DIM + value_dims, attended, is_output)
        tl.store(log_totals + part, best + tl.log2(total), in_tile < count)


@triton.jit(do_not_specialize=["tile_tokens"])
def _merge(
    merges: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    tile_tokens: tl.tensor,
    MERGE_FIELDS: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    merge, head = merges + tl.program_id(0) * MERGE_FIELDS, tl.program_id(1)
    first_tile, splits = tl.load(merge), tl.load(merge + 1)
    if splits == 0:
        return
    tile = tiles + first_tile * TILE_FIELDS
    first_token, count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    shares, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, LANES)
    is_share, is_dim = shares < splits, dims < DIM
    for token in tl.range(count, num_stages=1):
        part = ((first_tile + shares) * tile_tokens + token) * HEADS + head
        logs = tl.load(log_totals + part, is_share, float("-inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        is_part = is_share[:, None] & is_dim[None, :]
        attended = tl.load(parts + part[:, None] * DIM + dims[None, :], is_part, 0)
        merged = tl.sum(attended * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(output + ((first_token + token) * HEADS + head) * DIM + dims, merged, is_dim)
