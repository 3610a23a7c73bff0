"""Multiplies each pick of the router by its expert's weights, reading only the experts in use."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 64
_DEPTH = 64


def multiply_picks(inputs: Tensor, stack: Tensor, order: Tensor, counts: Tensor) -> Tensor:
    """`order` lists the picks by expert, and `counts` says how many each expert has.

    The result has a row for each pick. `inputs` has one for each pick, or for each token.
    """
    picks, experts = len(order), len(counts)
    outputs, rows = len(stack) // experts, 16 if picks <= 16 * experts else 64
    output = inputs.new_empty(picks, outputs)
    # Each expert's picks start a new tile.
    _multiply_picks[picks // rows + min(picks, experts), triton.cdiv(outputs, _COLUMNS)](
        *(inputs, stack, order, counts, output),
        INPUTS=inputs.shape[1],
        OUTPUTS=outputs,
        PICKS_AN_INPUT=picks // len(inputs),
        EXPERTS=experts,
        EXPERT_LANES=triton.next_power_of_2(experts),
        ROWS=rows,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH,
    )
    return output


@triton.jit
def _multiply_picks(
    inputs: tl.tensor,
    stack: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PICKS_AN_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_LANES)
    pick_counts = tl.load(counts + experts, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(pick_counts, ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    in_expert = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_pick = in_expert < tl.load(counts + expert)
    first_pick = tl.sum(tl.where(is_earlier, pick_counts, 0), 0)
    picks = tl.load(order + first_pick + in_expert, is_pick, 0)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    input_rows = inputs + picks // PICKS_AN_INPUT * INPUTS
    weight_rows = stack + (expert * OUTPUTS + columns) * INPUTS
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        depth = at + tl.arange(0, DEPTH)
        is_deep = depth < INPUTS
        x = tl.load(input_rows + depth[None, :], is_pick[:, None] & is_deep[None, :], 0)
        weights = tl.load(weight_rows + depth[:, None], is_deep[:, None] & (columns < OUTPUTS), 0)
        product = tl.dot(x, weights, product, input_precision="ieee")
    tl.store(output + picks * OUTPUTS + columns, product, is_pick[:, None] & (columns < OUTPUTS))
