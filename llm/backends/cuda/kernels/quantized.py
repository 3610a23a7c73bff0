"""Multiplies by quantized matrices and stacks of experts, and looks up their rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda import panels
from llm.backends.cuda.kernels.decode import PANEL, RUN, SHRINKAGE, decode, load_runs
from llm.backends.cuda.kernels.experts import Assignments, find_tile, sum_assignments
from llm.backends.cuda.kernels.rowwise import row_stride
from llm.backends.cuda.panels import Section
from llm.weights.specs import Matrix

# Each tile of rows decodes the weights anew. Beyond this, they are decoded once, for cuBLAS.
_MOST_FUSED_ROWS = 256
_SCRATCH_BYTES = 64 << 20
# Four for each multiprocessor of the largest cards. It is fixed, so that every card sums alike.
_WANTED_PROGRAMS = 512
# A split writes a float for each row, which must stay small beside the weights that it reads.
_FEWEST_INPUTS_PER_ROW = 16
_LOOKUP_RUNS = 4


def multiply(x: Tensor, matrix: Matrix, onto: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """It may overwrite `onto`."""
    if len(x) > _MOST_FUSED_ROWS:
        return _multiply_in_pieces(x, matrix, onto, scale)
    rows = 1 if len(x) == 1 else min(max(triton.next_power_of_2(len(x)), 16), 64)
    return _multiply_fused(x, matrix, rows, triton.cdiv(len(x), rows), onto=onto, scale=scale)


def multiply_by_experts(
    inputs: Tensor, stack: Matrix, assignments: Assignments, factors: Tensor | None = None
) -> Tensor:
    """As `multiply_assignments`."""
    # With very few assignments, hardly any two would share an expert's weights.
    rows = 1 if assignments.per_expert <= 0.25 else 16 if assignments.per_expert <= 16 else 64
    return _multiply_fused(inputs, stack, rows, assignments.tiles(rows), assignments, factors)


def look_up(table: Matrix, tokens: Tensor) -> Tensor:
    """A table has one part."""
    [section] = table.data.sections
    stored = _dequantized(section, 0, len(tokens), table.data.dtype, tokens)
    if section.input_order is None:
        return stored
    return torch.empty_like(stored).index_copy_(1, section.input_order[0], stored)


def _multiply_fused(
    x: Tensor,
    matrix: Matrix,
    rows: int,
    tiles: int,
    assignments: Assignments | None = None,
    factors: Tensor | None = None,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Splits the depth until the card is full. A second kernel adds the splits, in order."""
    count, runs = len(assignments.order if assignments else x), 8 if rows == 1 else 4
    steps = triton.cdiv(matrix.inputs, runs * panels.RUN)
    widest = max(section.words.shape[1] for section in matrix.data.sections)
    most_splits = max(1, matrix.inputs // (rows * _FEWEST_INPUTS_PER_ROW))
    split_steps = triton.cdiv(
        steps, min(triton.cdiv(_WANTED_PROGRAMS, tiles * widest), most_splits)
    )
    splits = triton.cdiv(steps, split_steps)
    is_final = splits == 1 and onto is None and scale == 1
    sums = x.new_empty(count, splits, matrix.outputs, dtype=x.dtype if is_final else torch.float32)
    for section in matrix.data.sections:
        inputs = _in_stored_order(x, section, assignments)
        _multiply_quantized[tiles, section.words.shape[1], splits](
            inputs,
            section.words,
            matrix.data.bias,
            factors,
            assignments and assignments.order,
            assignments and assignments.counts,
            sums,
            count,
            split_steps,
            LAYOUT=section.layout,
            INPUT_STRIDE=row_stride(inputs),
            RESULTS_PER_INPUT=count // len(inputs),
            FIRST_OUTPUT=section.outputs.start,
            WIDTH=section.width,
            OUTPUTS=matrix.outputs,
            EXPERTS=matrix.count,
            EXPERT_LANES=triton.next_power_of_2(matrix.count),
            ROWS=rows,
            RUNS=runs,
            STAGES=2 if x.dtype == torch.float32 else 3,
        )
    return sums[:, 0] if is_final else sum_assignments(sums, None, onto, scale, x.dtype)


def _multiply_in_pieces(x: Tensor, matrix: Matrix, onto: Tensor | None, scale: float) -> Tensor:
    """Dequantizes as many outputs at a time as fit in the scratch memory."""
    result = x.new_empty(len(x), matrix.outputs) if onto is None else onto
    step = max(1, _SCRATCH_BYTES // (panels.PANEL * matrix.inputs * x.itemsize)) * panels.PANEL
    for section in matrix.data.sections:
        inputs = _in_stored_order(x, section)
        for first in range(0, section.width, step):
            columns = result[:, section.outputs][:, first : first + step]
            weights = _dequantized(section, first, columns.shape[1], x.dtype)
            columns.addmm_(inputs, weights.T, beta=0 if onto is None else 1, alpha=scale)
            del weights  # The next piece takes its memory.
    return result if matrix.data.bias is None else result.add_(matrix.data.bias, alpha=scale)


def _in_stored_order(x: Tensor, section: Section, assignments: Assignments | None = None) -> Tensor:
    if section.input_order is None:
        return x
    if assignments is None:
        return x.index_select(1, section.input_order[0])
    orders = section.input_order.index_select(0, assignments.experts % len(assignments.counts))
    return x.gather(1, orders.view(len(x), -1)).view(orders.shape)


def _dequantized(
    section: Section, first: int, count: int, dtype: torch.dtype, tokens: Tensor | None = None
) -> Tensor:
    """The rows that `tokens` name, or else those from `first`, which starts a panel."""
    runs = section.layout.runs
    output = section.words.new_empty(count, runs * panels.RUN, dtype=dtype)
    _dequantize[triton.cdiv(count, panels.PANEL), triton.cdiv(runs, _LOOKUP_RUNS)](
        section.words[0, first // panels.PANEL :],
        tokens,
        output,
        count,
        LAYOUT=section.layout,
        RUNS=_LOOKUP_RUNS,
    )
    return output


@triton.jit(do_not_specialize=["count", "split_steps"])
def _multiply_quantized(
    inputs: tl.tensor,
    words: tl.tensor,
    biases: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    split_steps: tl.tensor,
    LAYOUT: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    RESULTS_PER_INPUT: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, panel, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if order is None:
        expert, results = 0, tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        is_result = results < count
    else:
        expert, results, is_result = find_tile(tile, order, counts, EXPERTS, EXPERT_LANES, ROWS)
        if expert >= EXPERTS:
            return
    stored_panel = (expert * tl.num_programs(1) + panel).to(tl.int64)
    weight_rows = words + stored_panel * (LAYOUT.words * PANEL) + tl.arange(0, PANEL)
    input_rows = (inputs + results // RESULTS_PER_INPUT * INPUT_STRIDE)[None, :]

    # One row needs no tensor cores. Each run then keeps its own sum, in its own thread.
    product = tl.zeros([PANEL, RUNS if ROWS == 1 else ROWS], tl.float32)
    end = tl.minimum((split + 1) * split_steps, (LAYOUT.runs + RUNS - 1) // RUNS)
    for step in tl.range(split * split_steps, end, num_stages=STAGES):
        runs = step * RUNS + tl.arange(0, RUNS)
        weights = decode(weight_rows, runs, LAYOUT)
        if ROWS == 1:
            x = load_runs(input_rows + tl.minimum(runs, LAYOUT.runs - 1)[None, :] * RUN, 1, RUN)
            terms = tl.reshape(weights * x.to(tl.float32), PANEL, RUNS, RUN)
            product += tl.where(runs[None, :] < LAYOUT.runs, tl.sum(terms, 2), 0)
        else:
            depth = (tl.arange(0, RUNS * RUN) + step * RUNS * RUN)[:, None]
            x = tl.load(input_rows + depth, (depth < LAYOUT.runs * RUN) & is_result[None, :], 0)
            product = tl.dot(weights.to(x.dtype), x, product, input_precision="ieee")
    if ROWS == 1:
        product = tl.sum(product, 1, keep_dims=True)
    product *= SHRINKAGE

    in_section = (panel * PANEL + tl.arange(0, PANEL))[:, None]
    columns, is_column = FIRST_OUTPUT + in_section, in_section < WIDTH
    if factors is not None:
        product *= tl.load(factors + results)[None, :]
    if biases is not None:
        product += tl.load(biases + expert * OUTPUTS + columns, is_column & (split == 0), 0)
    sum_rows = sums + (results * tl.num_programs(2) + split) * OUTPUTS
    tl.store(sum_rows[None, :] + columns, product, is_column & is_result[None, :])


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    words: tl.tensor,
    tokens: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    LAYOUT: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    tile, first_run = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS
    results = tile * PANEL + tl.arange(0, PANEL)
    if tokens is None:
        rows = words + tile * (LAYOUT.words * PANEL) + tl.arange(0, PANEL)
    else:
        token = tl.load(tokens + results, results < count, 0).to(tl.int64)
        rows = words + token // PANEL * (LAYOUT.words * PANEL) + token % PANEL
    weights = decode(rows, first_run + tl.arange(0, RUNS), LAYOUT) * SHRINKAGE
    depth = (first_run * RUN + tl.arange(0, RUNS * RUN))[None, :]
    is_real = (results < count)[:, None] & (depth < LAYOUT.runs * RUN)
    tl.store(output + results[:, None] * (LAYOUT.runs * RUN) + depth, weights, is_real)
