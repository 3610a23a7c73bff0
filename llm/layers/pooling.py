"""A model that gives one row for each input: its embedding, or a classifier's score."""

from dataclasses import dataclass

from torch import Tensor

from llm.layers.block import declared
from llm.layers.network import Network, run_layer
from llm.ops.activation import Activation
from llm.ops.linear import activated_linear, logits
from llm.ops.pooling import as_output, pool
from llm.ops.rope import rotation
from llm.ops.rows import embed
from llm.ops.table import ForwardContext
from llm.weights.pooling_config import PoolingMode
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix, Vector


@dataclass(frozen=True)
class Pool:
    """Leaves one row for each input."""

    mode: PoolingMode

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return pool(context, hidden, self.mode)


@dataclass(frozen=True)
class Dense:
    """A classifier's hidden layer."""

    matrix: Matrix
    activation: Activation

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return activated_linear(context, hidden, self.matrix, self.activation)


@dataclass(frozen=True, kw_only=True)
class PoolingNetwork(Network):
    """One of its stages leaves a single row for each input."""

    classifier: Matrix | None = None

    def forward(self, context: ForwardContext) -> Tensor:
        context.rotations = {rope: rotation(context, rope) for rope in self.ropes}
        hidden = embed(context, self.embedding, self.embedding_scale)
        for layer in self.layers:
            hidden = run_layer(context, layer, hidden)
        if self.classifier:
            return logits(context, hidden, self.classifier, 1.0, None)
        return as_output(context, hidden)

    @property
    def output_width(self) -> int:
        return self.classifier.outputs if self.classifier else self.embedding.inputs

    @property
    def weights(self) -> DeclaredWeights:
        return DeclaredWeights(
            matrices=declared(Matrix, self),
            vectors=declared(Vector, self),
            embedding=self.embedding,
            skipped=self.skipped,
        )
