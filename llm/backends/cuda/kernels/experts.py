"""Multiplies each token by the experts that it is assigned to, reading only those in use."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.backends.cuda.kernels.rowwise import RUN, row_stride
from llm.weights.specs import Matrix


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int


# By the assignments that an expert has on average, at most. These are near the tiles that vLLM
# tuned for the A100 and the H200. In three stages, each fits the 99 KiB of the smallest cards.
_TILES = {
    8: _Tile(rows=16, columns=64, depth=128, warps=4),
    24: _Tile(rows=32, columns=128, depth=128, warps=4),
    48: _Tile(rows=64, columns=128, depth=64, warps=4),
    math.inf: _Tile(rows=128, columns=256, depth=64, warps=8),
}
# So many tiles go through all the columns together, which keeps their inputs in the L2 cache.
_TILES_IN_A_GROUP = 16


class Assignments(NamedTuple):
    """An assignment to the expert after the last is another rank's, and is passed over."""

    experts: Tensor  # Of each assignment.
    order: Tensor  # Lists the assignments by expert.
    counts: Tensor  # How many each expert has.

    @property
    def per_expert(self) -> float:
        return len(self.order) / len(self.counts)

    def tiles(self, rows: int) -> int:
        """The most that there can be, since each expert's assignments start a new tile."""
        assignments = len(self.order)
        return min(assignments // rows + len(self.counts), assignments)


def sort_assignments(experts: Tensor, count: int) -> Assignments:
    # `bincount` would wait for the host, to learn its own length.
    counts = experts.new_zeros(count + 1).scatter_add_(0, experts, experts.new_ones(len(experts)))
    return Assignments(experts=experts, order=experts.argsort(), counts=counts[:count])


def _tile_for(assignments: Assignments, dtype: torch.dtype) -> _Tile:
    tile = next(tile for most, tile in _TILES.items() if assignments.per_expert <= most)
    if dtype == torch.float32:  # It takes twice the shared memory, and has no tensor cores.
        return _Tile(rows=min(tile.rows, 64), columns=64, depth=64, warps=4)
    return tile


def multiply_assignments(
    inputs: Tensor, stack: Matrix, assignments: Assignments, factors: Tensor | None = None
) -> Tensor:
    """Gives a row for each assignment. `inputs` has one for each assignment, or for each token.

    An assignment's input is multiplied by its number in `factors`.
    """
    count, experts, tile = len(assignments.order), stack.count, _tile_for(assignments, inputs.dtype)
    tiles = assignments.tiles(tile.rows)
    groups = triton.cdiv(tiles, _TILES_IN_A_GROUP)
    output = inputs.new_empty(count, stack.outputs)
    _multiply_assignments[
        triton.cdiv(tiles, groups), triton.cdiv(stack.outputs, tile.columns), groups
    ](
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
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=3,
    )
    return output


def sum_assignments(
    assignments: Tensor,
    weights: Tensor | None,
    onto: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    owners: Assignments | None = None,
) -> Tensor:
    """Adds up each token's assignments, which are [token, choice, column].

    Those that `owners` passes over were never written, and are left out.
    """
    tokens, choices, width = assignments.shape
    output = assignments.new_empty(tokens, width, dtype=dtype)
    _sum_assignments[tokens, triton.cdiv(width, RUN)](
        assignments,
        weights,
        owners and owners.experts,
        onto,
        output,
        EXPERTS=len(owners.counts) if owners else 0,
        ONTO_STRIDE=row_stride(onto),
        SCALE=scale,
        CHOICES=choices,
        WIDTH=width,
        RUN=RUN,
    )
    return output


@triton.jit
def find_tile(
    tile: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its assignments, and which are real. A spare one gets no expert."""
    experts = tl.arange(0, EXPERT_LANES)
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
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, assignments, is_assignment = find_tile(tile, order, counts, EXPERTS, EXPERT_LANES, ROWS)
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
    experts: tl.tensor,
    onto: tl.tensor,
    output: tl.tensor,
    EXPERTS: tl.constexpr,
    ONTO_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    is_real, total = columns < WIDTH, tl.full([RUN], 0, tl.float32)
    for choice in tl.static_range(CHOICES):
        assignment = token * CHOICES + choice
        is_written = is_real
        if experts is not None:
            is_written &= tl.load(experts + assignment) < EXPERTS
        values = tl.load(assignments + assignment * WIDTH + columns, is_written, 0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + assignment)
        total += values
    total *= SCALE
    if onto is not None:
        total += tl.load(onto + token * ONTO_STRIDE + columns, is_real, 0)
    tl.store(output + token * WIDTH + columns, total, is_real)
