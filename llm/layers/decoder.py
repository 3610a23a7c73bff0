"""A whole model: an embedding, layers of residual blocks, and a head that gives logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from llm.cache.specs import KvState, RecurrentState, State
from llm.layers.block import Layer, declared
from llm.ops.attention import AttentionSpec
from llm.ops.images import place_images
from llm.ops.linear import logits
from llm.ops.norm import Norm, rms_norm
from llm.ops.rope import Rope, rotation
from llm.ops.rows import embed, logit_rows
from llm.ops.table import ForwardContext, Op, OpTrace
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix, Vector


@dataclass(frozen=True)
class KeepLogitRows:
    """Drops the rows that need no logits, once the last state has been written."""

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        if context.per_layer_inputs is not None:
            context.per_layer_inputs = logit_rows(context, context.per_layer_inputs)
        return logit_rows(context, hidden)


def run_layer(context: ForwardContext, layer: Layer, hidden: Tensor) -> Tensor:
    for stage in layer:
        hidden = stage.update(context, hidden)
    return hidden


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Matrix
    embedding_scale: float = 1.0
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    is_tied: bool
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    image_parts: int = 0  # Each of its first layers gets one part of a tower's embeddings.
    # Regular expressions for the tensors that are left unread on purpose: towers and MTP heads.
    skipped: tuple[str, ...] = ()

    def forward(
        self,
        context: ForwardContext,
        run_layer: Callable[[Any, Layer, Tensor], Tensor] = run_layer,
    ) -> Tensor:
        """A back end may wrap `run_layer`, to compile or launch a layer at a time."""
        context.rotations = {rope: rotation(context, rope) for rope in self.ropes}
        hidden = embed(context, self.embedding, self.embedding_scale)
        for index, layer in enumerate(self.executed_layers):
            if index < self.image_parts:
                hidden = place_images(context, hidden, index)
            hidden = run_layer(context, layer, hidden)
        x = rms_norm(context, hidden, self.final_norm)
        return logits(context, x, self.head, self.logit_scale, self.logit_soft_cap)

    @cached_property
    def executed_layers(self) -> tuple[Layer, ...]:
        """The layers, with `KeepLogitRows` after the last stage that has state."""
        last_layer, last_stage = max(
            (layer_index, stage_index)
            for layer_index, layer in enumerate(self.layers)
            for stage_index, stage in enumerate(layer)
            if _states_of(stage)
        )
        stages = list(self.layers[last_layer])
        stages.insert(last_stage + 1, KeepLogitRows())
        return (*self.layers[:last_layer], tuple(stages), *self.layers[last_layer + 1 :])

    @cached_property
    def ropes(self) -> list[Rope]:
        return declared(Rope, self.layers)

    @property
    def short_limit(self) -> int | None:
        """With LongRoPE, the longest sequence that has the short factors."""
        return next((rope.short_limit for rope in self.ropes if rope.short_limit), None)

    @property
    def states(self) -> list[State]:
        return _states_of(self.layers)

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

    @property
    def ops(self) -> list[Op[Any, Any]]:
        """Every op that a forward pass calls."""
        trace = OpTrace()
        self.forward(ForwardContext(trace))
        return list(trace.ops.values())

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matmuls."""
        weights = sum(matrix.active_weights for matrix in declared(Matrix, self.layers))
        specs = declared(AttentionSpec, self.layers)
        # A window's cost stops growing, so it counts only where every layer has one.
        growing = [spec for spec in specs if not spec.state.window] or specs
        return weights / max(1, sum(spec.multiplications_per_key for spec in growing))


def _states_of(blocks: Any) -> list[State]:
    return [*declared(KvState, blocks), *declared(RecurrentState, blocks)]
