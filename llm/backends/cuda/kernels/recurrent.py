"""The causal convolution, and the scan of gated DeltaNet and Mamba-2.

Both read a chunk's source state and write other states, so no program waits for another.
"""

import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.inputs import BatchInputs
from llm.backends.cuda.kernels.rowwise import RUN, activated, row_stride
from llm.cache.specs import RecurrentState
from llm.ops.conv import ConvSpec
from llm.ops.scan import L2_EPSILON, ScanSpec
from llm.runner.state_indices import NO_STATE

_NO_STATE = tl.constexpr(NO_STATE)
_L2_EPSILON = tl.constexpr(L2_EPSILON)
# A program keeps this many columns of one head's matrix in its registers.
_STATE_COLUMNS = 32


def convolve(batch: BatchInputs, spec: ConvSpec, x: Tensor) -> Tensor:
    """A program takes some channels of one token."""
    output, (tokens, channels) = x.new_empty(x.shape), x.shape
    _convolve[tokens, triton.cdiv(channels, RUN)](
        x,
        spec.weight.data,
        spec.bias and spec.bias.data,
        output,
        batch.chunk_offsets,
        **_state_arguments(batch, spec.state),
        X_STRIDE=row_stride(x),
        CHANNELS=channels,
        TAPS=spec.taps,
        KIND=spec.activation.kind,
        SLOPE=spec.activation.slope,
        RUN=RUN,
    )
    return output


def scan(
    batch: BatchInputs,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    *,
    betas: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """Runs the delta rule with `betas`, or Mamba-2 with `skip`. Padding rows are left unset.

    A program takes some columns of one head's matrix through a chunk, token by token.
    """
    output = values.new_empty(values.shape)
    _scan[len(batch.chunk_lengths), spec.heads, triton.cdiv(spec.value_dim, _STATE_COLUMNS)](
        queries,
        keys,
        values,
        steps,
        betas,
        skip,
        spec.decay_rates.data,
        spec.step_bias.data,
        output,
        batch.chunk_firsts,
        batch.chunk_lengths,
        **_state_arguments(batch, spec.state),
        QUERY_STRIDE=row_stride(queries),
        KEY_STRIDE=row_stride(keys),
        VALUE_STRIDE=row_stride(values),
        STEP_STRIDE=row_stride(steps),
        BETA_STRIDE=row_stride(betas),
        LEAST_STEP=float(spec.step_limits[0]),
        MOST_STEP=float(spec.step_limits[1]),
        HEADS=spec.heads,
        GROUP=spec.heads // spec.key_heads,
        KEY_DIM=spec.key_dim,
        KEY_LANES=triton.next_power_of_2(spec.key_dim),
        VALUE_DIM=spec.value_dim,
        COLUMNS=_STATE_COLUMNS,
    )
    return output


def _state_arguments(batch: BatchInputs, state: RecurrentState) -> dict[str, Tensor | int]:
    """What a kernel needs to find a state's pieces, which it counts from its entry's first page."""
    cache, placement = state.data.cache, state.data.placement
    return {
        "sources": batch.sources,
        "targets": batch.targets,
        "pages": batch.pages,
        "cache": cache,
        "first_piece": placement.page * placement.per_page + placement.first,
        "PER_PAGE": placement.per_page,
        "PAGE_STRIDE": cache.stride(0),
        "PIECE_STRIDE": placement.piece_bytes // cache.itemsize,
    }


@triton.jit
def _locate(
    pages: tl.tensor,
    state: tl.tensor,
    piece: tl.tensor,
    PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """A piece's offset in the cache. For NO_STATE it is meaningless, but safe to compute."""
    page = tl.load(pages + state + piece // PER_PAGE, state != _NO_STATE, 0)
    return page.to(tl.int64) * PAGE_STRIDE + piece % PER_PAGE * PIECE_STRIDE


@triton.jit(do_not_specialize=["first_piece"])
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    chunk_offsets: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    first_piece: tl.tensor,
    PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    is_real, offset = channels < CHANNELS, tl.load(chunk_offsets + token)
    source, target = tl.load(sources + token), tl.load(targets + token)
    total = tl.full([RUN], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        # The source's pieces and then the chunk's rows are the inputs, in order.
        if offset + tap >= TAPS - 1:
            row = token + tap - (TAPS - 1)
            inputs = tl.load(x + row * X_STRIDE + channels, is_real, 0).to(tl.float32)
        else:
            piece = first_piece + offset + tap
            stored = cache + _locate(pages, source, piece, PER_PAGE, PAGE_STRIDE, PIECE_STRIDE)
            inputs = tl.load(stored + channels, is_real & (source != _NO_STATE), 0)
        total += inputs * tl.load(weights + tap * CHANNELS + channels, is_real, 0)
        if tap > 0 and target != _NO_STATE:
            piece = first_piece + tap - 1
            saved = cache + _locate(pages, target, piece, PER_PAGE, PAGE_STRIDE, PIECE_STRIDE)
            tl.store(saved + channels, inputs, is_real)
    if bias is not None:
        total += tl.load(bias + channels, is_real, 0)
    tl.store(output + token * CHANNELS + channels, activated(total, KIND, SLOPE), is_real)


@triton.jit(do_not_specialize=["first_piece"])
def _scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    skip: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    output: tl.tensor,
    chunk_firsts: tl.tensor,
    chunk_lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    first_piece: tl.tensor,
    PER_PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    STEP_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    length = tl.load(chunk_lengths + tl.program_id(0))
    if length == 0:
        return
    first, head = tl.load(chunk_firsts + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    dims, columns = tl.arange(0, KEY_LANES), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    cells = cache + dims[:, None] * VALUE_DIM + columns[None, :]
    is_cell = is_dim[:, None] & is_column[None, :]
    source, piece = tl.load(sources + first), first_piece + head
    stored = _locate(pages, source, piece, PER_PAGE, PAGE_STRIDE, PIECE_STRIDE)
    state = tl.load(cells + stored, is_cell & (source != _NO_STATE), 0)
    rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    key_columns, value_columns = head // GROUP * KEY_DIM + dims, head * VALUE_DIM + columns

    for offset in range(length):
        token = first + offset
        query = tl.load(queries + token * QUERY_STRIDE + key_columns, is_dim, 0).to(tl.float32)
        key = tl.load(keys + token * KEY_STRIDE + key_columns, is_dim, 0).to(tl.float32)
        value = tl.load(values + token * VALUE_STRIDE + value_columns, is_column, 0).to(tl.float32)
        step = tl.load(steps + token * STEP_STRIDE + head).to(tl.float32) + step_bias
        softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
        time_step = tl.clamp(softplus, LEAST_STEP, MOST_STEP, propagate_nan=tl.PropagateNan.ALL)
        state *= tl.exp(-rate * time_step)
        if betas is not None:
            query *= tl.rsqrt((tl.sum(query * query, 0) + _L2_EPSILON) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_EPSILON)
            strength = tl.sigmoid(tl.load(betas + token * BETA_STRIDE + head).to(tl.float32))
            update = (value - tl.sum(state * key[:, None], 0)) * strength
        else:
            update = value * time_step
        state += key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += value * tl.load(skip + head)
        tl.store(output + token * (HEADS * VALUE_DIM) + value_columns, result, is_column)
        target = tl.load(targets + token)
        if target != _NO_STATE:
            saved = _locate(pages, target, piece, PER_PAGE, PAGE_STRIDE, PIECE_STRIDE)
            tl.store(cells + saved, state, is_cell)
