"""The feed-forward block."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import SIGMOID, Activation, gate
from llm.ops.linear import activated_linear, linear
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class Mlp:
    up: Matrix
    down: Matrix
    activation: Activation
    output_gate: Matrix | None = None  # One output, whose sigmoid weighs a shared expert.

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        hidden = activated_linear(context, x, self.up, self.activation)
        if self.output_gate:
            # `down` is linear and has no bias here, so its input can be weighed instead.
            hidden = gate(context, hidden, linear(context, x, self.output_gate), SIGMOID)
        return linear(context, hidden, self.down, onto, scale)
