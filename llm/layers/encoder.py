"""The blocks and stages of an encoder, which reads an input whole and keeps no state."""

from dataclasses import dataclass

from torch import Tensor

from llm.layers.block import Block
from llm.ops.encoder_attention import EncoderAttentionSpec, encoder_attention
from llm.ops.linear import linear
from llm.ops.norm import LayerNorm, Norm, layer_norm, rms_norm
from llm.ops.positions import PositionSpec, add_positions
from llm.ops.rows import split
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class EncoderAttention:
    spec: EncoderAttentionSpec
    input: Matrix  # It gives the queries, the keys and the values.
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        width = self.output.inputs
        queries, keys, values = split(context, linear(context, x, self.input), width, width, width)
        x = encoder_attention(context, self.spec, queries, keys, values)
        return linear(context, x, self.output, onto, scale)


@dataclass(frozen=True)
class AddPositions:
    spec: PositionSpec

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return add_positions(context, hidden, self.spec)


@dataclass(frozen=True)
class ApplyNorm:
    """Normalizes the residual stream itself."""

    norm: Norm | LayerNorm
    in_place: bool = False  # A layer norm can then do without a second buffer.

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        if isinstance(self.norm, LayerNorm):
            return layer_norm(context, hidden, self.norm, in_place=self.in_place)
        return rms_norm(context, hidden, self.norm)


@dataclass(frozen=True)
class PreNorm:
    """Adds a block's output to the residual stream, of which it reads a normalized copy."""

    norm: LayerNorm | None
    block: Block

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        x = layer_norm(context, hidden, self.norm) if self.norm else hidden
        return self.block.forward(context, x, onto=hidden)


@dataclass(frozen=True)
class PostNorm:
    """Adds a block's output to the residual stream, and normalizes the sum."""

    block: Block
    norm: LayerNorm

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        total = self.block.forward(context, hidden, onto=hidden)
        return layer_norm(context, total, self.norm, in_place=True)
