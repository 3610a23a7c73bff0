"""The blocks of Gemma 4's tower, whose matrices may each limit their inputs and outputs."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import Activation, gate
from llm.ops.encoder_attention import EncoderAttentionSpec, encoder_attention
from llm.ops.images import clamp
from llm.ops.linear import linear
from llm.ops.norm import Norm, rms_norm
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix, Vector

Limits = tuple[Vector, Vector]  # The lowest value and the highest.


@dataclass(frozen=True)
class ClippedLinear:
    matrix: Matrix
    input_limits: Limits | None = None
    output_limits: Limits | None = None

    def apply(self, context: ForwardContext, x: Tensor) -> Tensor:
        x = clamp(context, x, *self.input_limits) if self.input_limits else x
        x = linear(context, x, self.matrix)
        return clamp(context, x, *self.output_limits) if self.output_limits else x


@dataclass(frozen=True, kw_only=True)
class ClippedAttention:
    """It stands before an output norm, so it takes no `onto` and no `scale`."""

    spec: EncoderAttentionSpec
    inputs: tuple[tuple[ClippedLinear, Norm], ...]  # For the queries, the keys and the values.
    output: ClippedLinear

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        heads = (rms_norm(context, each.apply(context, x), norm) for each, norm in self.inputs)
        return self.output.apply(context, encoder_attention(context, self.spec, *heads))


@dataclass(frozen=True, kw_only=True)
class ClippedMlp:
    """It stands before an output norm too."""

    gates: ClippedLinear
    up: ClippedLinear
    down: ClippedLinear
    activation: Activation

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        ups, gates = self.up.apply(context, x), self.gates.apply(context, x)
        return self.down.apply(context, gate(context, ups, gates, self.activation))
