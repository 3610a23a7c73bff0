"""LFM2's gated short convolution."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import IDENTITY, gate
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import linear
from llm.ops.rows import split
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    input: Matrix  # Gives the input gates, the output gates and the values.
    conv: ConvSpec
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        width = self.output.inputs
        before, after, x = split(context, linear(context, x, self.input), width, width, width)
        x = causal_conv(context, gate(context, x, before, IDENTITY), self.conv)
        return linear(context, gate(context, x, after, IDENTITY), self.output, onto, scale)
