"""A whole model: an embedding, layers of residual blocks, and a head that gives logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from llm.layers.block import Layer, declared
from llm.layers.network import Network, run_layer, states_of
from llm.ops.collective import embed_across_ranks, gather_logits
from llm.ops.images import place_images
from llm.ops.linear import logits
from llm.ops.norm import Norm, rms_norm
from llm.ops.rope import rotation
from llm.ops.rows import logit_rows
from llm.ops.table import ForwardContext
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix, Vector


@dataclass(frozen=True)
class KeepLogitRows:
    """Drops the rows that need no logits, once the last state has been written."""

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        if context.per_layer_inputs is not None:
            context.per_layer_inputs = logit_rows(context, context.per_layer_inputs)
        return logit_rows(context, hidden)


@dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    final_norm: Norm
    head: Matrix
    is_tied: bool
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    image_parts: int = 0  # Each of its first layers gets one part of a tower's embeddings.

    def forward(
        self,
        context: ForwardContext,
        run_layer: Callable[[Any, Layer, Tensor], Tensor] = run_layer,
    ) -> Tensor:
        """A back end may wrap `run_layer`, to compile or launch a layer at a time."""
        context.rotations = {rope: rotation(context, rope) for rope in self.ropes}
        hidden = embed_across_ranks(context, self.embedding, self.embedding_scale)
        for index, layer in enumerate(self.executed_layers):
            if index < self.image_parts:
                hidden = place_images(context, hidden, index)
            hidden = run_layer(context, layer, hidden)
        x = rms_norm(context, hidden, self.final_norm)
        own = logits(context, x, self.head, self.logit_scale, self.logit_soft_cap)
        return gather_logits(context, own, self.head.shard) if self.head.shard else own

    @cached_property
    def executed_layers(self) -> tuple[Layer, ...]:
        """The layers, with `KeepLogitRows` after the last stage that has state."""
        last_layer, last_stage = max(
            (layer_index, stage_index)
            for layer_index, layer in enumerate(self.layers)
            for stage_index, stage in enumerate(layer)
            if states_of(stage)
        )
        stages = list(self.layers[last_layer])
        stages.insert(last_stage + 1, KeepLogitRows())
        return (*self.layers[:last_layer], tuple(stages), *self.layers[last_layer + 1 :])

    @property
    def output_width(self) -> int:
        return self.head.whole.outputs

    @property
    def weights(self) -> DeclaredWeights:
        return DeclaredWeights(
            matrices=declared(Matrix, self),
            vectors=declared(Vector, self),
            embedding=self.embedding,
            head=self.head,
            is_tied=self.is_tied,
            skipped=self.skipped,
        )
