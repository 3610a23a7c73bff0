"""What all blocks have in common, and the residual connection around them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from llm.ops.activation import rescale
from llm.ops.norm import Norm, rms_norm
from llm.ops.table import ForwardContext
from llm.weights.specs import Vector

Declared = TypeVar("Declared")


class Block(Protocol):
    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """Returns the block's output times `scale`, added to `onto`, which it may overwrite."""


class Stage(Protocol):
    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        """Returns the next residual stream, and may overwrite this one."""


# The stages of one of a checkpoint's layers. A back end may compile or launch one at a time.
Layer = tuple[Stage, ...]


@dataclass(frozen=True, kw_only=True)
class Residual:
    """Adds a block's output to the residual stream, with a norm before it, after it, or both."""

    block: Block
    norm: Norm | None = None
    output_norm: Norm | None = None
    scale: float = 1.0  # Only without an output norm.

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return self.add(context, hidden, onto=hidden)

    def add(self, context: ForwardContext, hidden: Tensor, onto: Tensor | None) -> Tensor:
        x = rms_norm(context, hidden, self.norm) if self.norm else hidden
        if self.output_norm:
            return rms_norm(context, self.block.forward(context, x), self.output_norm, onto)
        return self.block.forward(context, x, onto, self.scale)


@dataclass(frozen=True, kw_only=True)
class Branches:
    """Adds the normalized sum of blocks that all read the same residual stream."""

    first: Residual
    second: Residual
    output_norm: Norm

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        total = self.second.add(context, hidden, onto=self.first.add(context, hidden, onto=None))
        return rms_norm(context, total, self.output_norm, hidden)


@dataclass(frozen=True)
class Rescale:
    """Multiplies the residual stream by one stored number."""

    factor: Vector

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return rescale(context, hidden, self.factor)


def declared(kind: type[Declared], *blocks: Any) -> list[Declared]:
    """Every object of this kind in the blocks' fields, at any depth, once each and in order."""
    return list({id(each): each for each in _walk(blocks) if isinstance(each, kind)}.values())


def _walk(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)
    elif is_dataclass(value):
        yield value
        for field in fields(value):
            if field.repr:  # The others are what a back end has loaded or allocated.
                yield from _walk(getattr(value, field.name))
