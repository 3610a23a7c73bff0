"""The norm and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from llm.models.spec import Activation

_ACTIVATION_RUN = 1024


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    output, (rows, width) = hidden.new_empty(hidden.shape), hidden.shape
    lanes = triton.next_power_of_2(width)
    _rms_norm[(rows,)](hidden, weight, output, epsilon, width, lanes, num_warps=8)
    return output


def activate(gates_and_ups: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gates_and_ups), gates_and_ups.shape[1] // 2
    output = gates_and_ups.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _ACTIVATION_RUN))
    _activate[grid](gates_and_ups, output, width, _ACTIVATION_RUN, activation == "gelu_tanh")
    return output


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    columns = tl.arange(0, LANES)
    row, is_real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(hidden + row, is_real, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    tl.store(output + row, values * scale * tl.load(weight + columns, is_real, 0), is_real)


@triton.jit
def _activate(
    gates_and_ups: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    is_real, gates = columns < WIDTH, gates_and_ups + 2 * row * WIDTH + columns
    gate = tl.load(gates, is_real, 0).to(tl.float32)
    up = tl.load(gates + WIDTH, is_real, 0).to(tl.float32)
    # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    opening = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(opening) * up, is_real)
