"""Gemma's per-layer embeddings: a second, small input for every layer."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import Activation, gate
from llm.ops.collective import embed_across_ranks
from llm.ops.linear import linear
from llm.ops.norm import Norm, rms_norm
from llm.ops.rows import columns
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """Makes all layers' inputs at once: a table's row, plus a projection of the main embedding."""

    table: Matrix
    table_scale: float
    projection: Matrix
    projection_scale: float
    norm: Norm  # Over each layer's part.

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        projected = linear(context, hidden, self.projection, scale=self.projection_scale)
        looked_up = embed_across_ranks(context, self.table, self.table_scale)
        context.per_layer_inputs = rms_norm(context, projected, self.norm, onto=looked_up)
        return hidden


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """Gates one layer's input by the residual stream."""

    layer: int
    gates: Matrix
    activation: Activation
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        start = self.layer * self.gates.outputs
        inputs = columns(context, context.per_layer_inputs, start, start + self.gates.outputs)
        x = gate(context, inputs, linear(context, x, self.gates), self.activation)
        return linear(context, x, self.output, onto, scale)
