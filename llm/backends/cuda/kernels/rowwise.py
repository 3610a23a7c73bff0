"""The norm and the activations."""

import math

import triton
import triton.language as tl
from torch import Tensor

from llm.ops.activation import Activation
from llm.ops.norm import Norm

# How many columns a program takes, where the columns are independent.
RUN = 1024


def row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


def normalize(x: Tensor, norm: Norm, onto: Tensor | None) -> Tensor:
    output, (rows, width) = x.new_empty(x.shape), x.shape
    group = norm.group or width
    lanes = triton.next_power_of_2(group)
    at_once = min(max(1, RUN // lanes), triton.next_power_of_2(width // group))
    _normalize[rows, triton.cdiv(width, group * at_once)](
        x,
        norm.weight.data,
        onto,
        output,
        norm.epsilon,
        X_STRIDE=row_stride(x),
        ONTO_STRIDE=row_stride(onto),
        WIDTH=width,
        GROUP=group,
        LANES=lanes,
        AT_ONCE=at_once,
        num_warps=8,
    )
    return output


def activate(gates: Tensor, ups: Tensor | None, activation: Activation) -> Tensor:
    """Activates the gates, and multiplies them by the ups if there are any."""
    output, (rows, width) = gates.new_empty(gates.shape), gates.shape
    _activate[rows, triton.cdiv(width, RUN)](
        gates,
        ups,
        output,
        GATE_STRIDE=row_stride(gates),
        GATE_STEP=gates.stride(1),  # It is 0 where one gate serves a whole row.
        UP_STRIDE=row_stride(ups),
        WIDTH=width,
        RUN=RUN,
        KIND=activation.kind,
        SLOPE=activation.slope,
        LIMIT=activation.limit if activation.limit < math.inf else None,
        UP_OFFSET=activation.up_offset,
    )
    return output


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "silu":
        x *= tl.sigmoid(SLOPE * x)
    elif KIND == "gelu_tanh":
        # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif KIND == "relu2":
        x = tl.where(x < 0, 0, x * x)
    else:
        tl.static_assert(KIND == "identity")
    return x


@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    onto: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    X_STRIDE: tl.constexpr,
    ONTO_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    columns = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None] * GROUP + lanes
    is_real = (lanes < GROUP) & (columns < WIDTH)
    values = tl.load(x + row * X_STRIDE + columns, is_real, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / GROUP + epsilon)[:, None]
    values = values * scale * tl.load(weight + columns, is_real, 0)
    if onto is not None:
        values += tl.load(onto + row * ONTO_STRIDE + columns, is_real, 0)
    tl.store(output + row * WIDTH + columns, values, is_real)


@triton.jit
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    output: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATE_STEP: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    KIND: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    is_real = columns < WIDTH
    gate = tl.load(gates + row * GATE_STRIDE + columns * GATE_STEP, is_real, 0).to(tl.float32)
    if ups is None:
        result = activated(gate, KIND, SLOPE)
    else:
        up = tl.load(ups + row * UP_STRIDE + columns, is_real, 0).to(tl.float32)
        if LIMIT is not None:
            gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result = activated(gate, KIND, SLOPE) * (up + UP_OFFSET)
    tl.store(output + row * WIDTH + columns, result, is_real)
