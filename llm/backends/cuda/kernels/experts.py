"""Multiplies each token by the experts that it is assigned to, reading only those in use."""

import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.kernels.rowwise import RUN, row_stride
from llm.weights.specs import Matrix

_COLUMNS = 64
_DEPTH = 64


def multiply_assignments(
    inputs: Tensor, stack: Matrix, order: Tensor, counts: Tensor, factors: Tensor | None = None
) -> Tensor:
    """Gives a row for each assignment. `inputs` has one for each assignment, or for each token.

    `order` lists the assignments by expert, and `counts` says how many each expert has. An
    assignment's input is multiplied by its number in `factors`.
    """
    assignments, experts = len(order), stack.count
    rows = 16 if assignments <= 16 * experts else 64
    output = inputs.new_empty(assignments, stack.outputs)
    # Each expert's assignments start a new tile.
    _multiply_assignments[
        assignments // rows + min(assignments, experts), triton.cdiv(stack.outputs, _COLUMNS)
    ](
        inputs,
        stack.data.weight,
        stack.data.bias,
        factors,
        order,
        counts,
        output,
        INPUT_STRIDE=row_stride(inputs),
        INPUTS=stack.inputs,
        OUTPUTS=stack.outputs,
        ASSIGNMENTS_PER_INPUT=assignments // len(inputs),
        EXPERTS=experts,
        EXPERT_LANES=triton.next_power_of_2(experts),
        ROWS=rows,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH,
    )
    return output


def sum_assignments(
    assignments: Tensor, weights: Tensor | None, onto: Tensor | None, scale: float
) -> Tensor:
    """Adds up each token's assignments, which are [token, rank, column]."""
    tokens, ranks, width = assignments.shape
    output = assignments.new_empty(tokens, width)
    _sum_assignments[tokens, triton.cdiv(width, RUN)](
        assignments,
        weights,
        onto,
        output,
        ONTO_STRIDE=row_stride(onto),
        SCALE=scale,
        RANKS=ranks,
        WIDTH=width,
        RUN=RUN,
    )
    return output


@triton.jit
def _multiply_assignments(
    inputs: tl.tensor,
    stack: tl.tensor,
    biases: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ASSIGNMENTS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_LANES)
    assignment_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(assignment_counts, ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    in_expert = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_assignment = in_expert < tl.load(counts + expert)
    first_assignment = tl.sum(tl.where(is_earlier, assignment_counts, 0), 0)
    assignments = tl.load(order + first_assignment + in_expert, is_assignment, 0)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    input_rows = inputs + assignments // ASSIGNMENTS_PER_INPUT * INPUT_STRIDE
    weight_rows = stack + (expert * OUTPUTS + columns) * INPUTS
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        depth = at + tl.arange(0, DEPTH)
        is_deep = depth < INPUTS
        x = tl.load(input_rows + depth[None, :], is_assignment[:, None] & is_deep[None, :], 0)
        weights = tl.load(weight_rows + depth[:, None], is_deep[:, None] & (columns < OUTPUTS), 0)
        product = tl.dot(x, weights, product, input_precision="ieee")
    if factors is not None:
        product *= tl.load(factors + assignments)
    if biases is not None:
        product += tl.load(biases + expert * OUTPUTS + columns, columns < OUTPUTS, 0)
    tl.store(
        output + assignments * OUTPUTS + columns,
        product,
        is_assignment[:, None] & (columns < OUTPUTS),
    )


@triton.jit
def _sum_assignments(
    assignments: tl.tensor,
    weights: tl.tensor,
    onto: tl.tensor,
    output: tl.tensor,
    ONTO_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    is_real, total = columns < WIDTH, tl.full([RUN], 0, tl.float32)
    for rank in tl.static_range(RANKS):
        assignment = token * RANKS + rank
        values = tl.load(assignments + assignment * WIDTH + columns, is_real, 0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + assignment)
        total += values
    total *= SCALE
    if onto is not None:
        total += tl.load(onto + token * ONTO_STRIDE + columns, is_real, 0)
    tl.store(output + token * WIDTH + columns, total, is_real)
