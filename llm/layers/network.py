"""What a back end runs: an embedding and layers of stages, whatever its head gives."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from llm.cache.specs import KvState, RecurrentState, State
from llm.layers.block import Layer, declared
from llm.ops.attention import AttentionSpec
from llm.ops.encoder_attention import EncoderAttentionSpec
from llm.ops.positions import PositionSpec
from llm.ops.rope import Rope
from llm.ops.table import ForwardContext, Op, OpTrace
from llm.rank import Rank
from llm.weights.reader import DeclaredWeights
from llm.weights.specs import Matrix


def run_layer(context: ForwardContext, layer: Layer, hidden: Tensor) -> Tensor:
    for stage in layer:
        hidden = stage.update(context, hidden)
    return hidden


@dataclass(frozen=True, kw_only=True)
class Network(ABC):
    embedding: Matrix
    embedding_scale: float = 1.0
    layers: tuple[Layer, ...]
    # Regular expressions for the tensors that are left unread on purpose: towers and MTP heads.
    skipped: tuple[str, ...] = ()
    rank: Rank = field(default_factory=Rank)  # Whose part of the model this is.

    @abstractmethod
    def forward(self, context: ForwardContext) -> Tensor:
        """Returns a row of float32 for each row of logits that the chunks ask for."""

    @property
    @abstractmethod
    def output_width(self) -> int: ...

    @property
    @abstractmethod
    def weights(self) -> DeclaredWeights: ...

    @cached_property
    def ropes(self) -> list[Rope]:
        return declared(Rope, self.layers)

    @property
    def short_limit(self) -> int | None:
        """With LongRoPE, the longest sequence that has the short factors."""
        return next((rope.short_limit for rope in self.ropes if rope.short_limit), None)

    @property
    def longest_input(self) -> int:
        """How many tokens its learned positions can number."""
        return min((x.positions for x in declared(PositionSpec, self.layers)), default=sys.maxsize)

    @property
    def states(self) -> list[State]:
        return states_of(self.layers)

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
        for_each_key = sum(spec.multiplications_per_key for spec in growing)
        # Seeing both ways, a token meets twice as many keys as its position says, on average.
        unlimited = (s for s in declared(EncoderAttentionSpec, self.layers) if s.radius is None)
        for_each_key += sum(2 * spec.multiplications_per_key for spec in unlimited)
        return weights / max(1, for_each_key)


def states_of(blocks: Any) -> list[State]:
    return [*declared(KvState, blocks), *declared(RecurrentState, blocks)]
