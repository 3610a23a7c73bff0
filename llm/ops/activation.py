"""Activation functions, and the ops that multiply element by element."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional

from llm.ops.context import TensorContext
from llm.ops.table import op
from llm.weights.specs import Vector

ActivationKind = Literal["identity", "sigmoid", "silu", "gelu_tanh", "relu2", "gelu", "tanh"]


@dataclass(frozen=True)
class Activation:
    """The other fields describe gpt-oss's clamped SwiGLU."""

    kind: ActivationKind
    slope: float = 1.0  # SiLU is x * sigmoid(slope * x).
    limit: float = math.inf  # Gates are clamped above at it, and ups on both sides.
    up_offset: float = 0.0

    def apply(self, x: Tensor) -> Tensor:
        match self.kind:
            case "identity":
                return x
            case "sigmoid":
                return x.sigmoid()
            case "silu":
                return functional.silu(x) if self.slope == 1 else x * (self.slope * x).sigmoid()
            case "gelu_tanh":
                return functional.gelu(x, approximate="tanh")
            case "relu2":
                return x.relu().square()
            case "gelu":
                return functional.gelu(x)
            case "tanh":
                return x.tanh()

    def apply_gated(self, gates: Tensor, ups: Tensor) -> Tensor:
        if self.limit < math.inf:
            gates, ups = gates.clamp(max=self.limit), ups.clamp(-self.limit, self.limit)
        return self.apply(gates) * (ups + self.up_offset if self.up_offset else ups)


IDENTITY, SIGMOID, SILU = Activation("identity"), Activation("sigmoid"), Activation("silu")


@op
def gate(context: TensorContext, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    """Multiplies `x` by the activated gates. A single column of gates serves the whole row."""
    return activation.apply_gated(gates, x)


@op
def rescale(context: TensorContext, x: Tensor, factor: Vector) -> Tensor:
    """Multiplies `x` by one stored number, and may overwrite it."""
    result: Tensor = (x * factor.data).to(x.dtype)
    return result
