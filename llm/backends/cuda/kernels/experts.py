"""Multiplies each token by the experts that it is assigned to, reading only those in use."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.kernels.rowwise import RUN, row_stride
from llm.weights.specs import Matrix

_COLUMNS = 64
_DEPTH = 64


class Assignments(NamedTuple):
    experts: Tensor  # Of each assignment.
    order: Tensor  # Lists the assignments by expert.
    counts: Tensor  # How many each expert has.

    @property
    def tile_rows(self) -> int:
        return 16 if len(self.order) <= 16 * len(self.counts) else 64

    def tiles(self, rows: int) -> int:
        """The most that there can be, since each expert's assignments start a new tile."""
        assignments = len(self.order)
        return min(assignments // rows + len(self.counts), assignments)


def sort_assignments(experts: Tensor, count: int) -> Assignments:
    # `bincount` would wait for the host, to learn its own length.
    counts = experts.new_zeros(count).scatter_add_(0, experts, experts.new_ones(len(experts)))
    return Assignments(experts=experts, order=experts.argsort(), counts=counts)


def multiply_assignments(
    inputs: Tensor, stack: Matrix, assignments: Assignments, factors: Tensor | None = None
) -> Tensor:
    """Gives a row for each assignment. `inputs` has one for each assignment, or for each token.

    An assignment's input is multiplied by its number in `factors`.
    """
    count, experts, rows = len(assignments.order), stack.count, assignments.tile_rows
    output = inputs.new_empty(count, stack.outputs)
    _multiply_assignments[assignments.tiles(rows), triton.cdiv(stack.outputs, _COLUMNS)](
        inputs,
        stack.data.weight,
        stack.data.bias,
        factors,
        assignments.order,
        assignments.counts,
        output,
        INPUT_STRIDE=row_stride(inputs),
        INPUTS=stack.inputs,
        OUTPUTS=stack.outputs,
        ASSIGNMENTS_PER_INPUT=count // len(inputs),
        EXPERTS=experts,
        EXPERT_LANES=triton.next_power_of_2(experts),
        ROWS=rows,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH,
    )
    return output


def sum_assignments(
    assignments: Tensor,
    weights: Tensor | None,
    onto: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Adds up each token's assignments, which are [token, rank, column]."""
    tokens, ranks, width = assignments.shape
    output = assignments.new_empty(tokens, width, dtype=dtype)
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
def find_tile(
    order: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its assignments, and which are real. A spare one gets no expert."""
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_LANES)
    assignment_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(assignment_counts, ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    in_expert = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_assignment = in_expert < tl.load(counts + expert, expert < EXPERTS, 0)
    first_assignment = tl.sum(tl.where(is_earlier, assignment_counts, 0), 0)
    return expert, tl.load(order + first_assignment + in_expert, is_assignment, 0), is_assignment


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
    expert, assignments, is_assignment = find_tile(order, counts, EXPERTS, EXPERT_LANES, ROWS)
    if expert >= EXPERTS:
        return
    assignments = assignments[:, None]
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
