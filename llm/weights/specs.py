"""The weights that a block can declare: their shapes, and where they lie in a checkpoint.

Names are relative to the text model's root, such as `model.`, which the reader finds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from llm.rank import Rank
from llm.weights.quantized import Weight, dense

OUTPUT_MATRIX = "lm_head"  # It lies outside the root, as a classifier does.

# A `precise` matrix is never quantized, and a `vocabulary` one keeps at least 8 bits.
Role = Literal["plain", "precise", "vocabulary"]


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class StoredPart(NamedTuple):
    """Some outputs of a matrix, in the form that their file has them in."""

    weight: Weight
    bias: Tensor | None = None


def joined_bias(parts: Sequence[StoredPart]) -> Tensor | None:
    if all(part.bias is None for part in parts):
        return None
    return torch.cat([torch.zeros(w.shape[0]) if bias is None else bias for w, bias in parts])


def dense_linear(parts: Sequence[StoredPart], dtype: torch.dtype) -> Linear:
    """Joins the parts of a matrix. Those that are quantized become `dtype`."""
    weights = [dense(part.weight, dtype) for part in parts]
    return Linear(torch.cat(weights) if len(parts) > 1 else weights[0], joined_bias(parts))


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    """Some rows of a matrix, as one stored tensor gives them.

    For a stack of matrices, either `name` has `{}` for each one's number, or the tensor is
    [matrix, outputs, inputs], once it is transposed or viewed.
    """

    name: str
    shape: tuple[int, ...]  # With the inputs last, unless there is a `view`.
    is_transposed: bool = False  # It is stored with the outputs last, unless it is quantized.
    may_be_transposed: bool = False  # Told by its shape, so a square one is taken as it is.
    bias: str | None = None  # The name of a bias, which is used if the checkpoint has it.
    view: Callable[[Tensor], Tensor] | None = None  # A quantized tensor is dequantized for it.
    rows: Tensor | None = None  # Picks and orders the outputs.


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard:
    """What one rank holds of a matrix: some `members` of a stack, some `rows` or some `columns`."""

    rank: Rank
    whole: "Matrix"
    members: range | None = None
    rows: Tensor | None = None
    # The ranks' products are then summed, so only the first rank has the bias.
    columns: Tensor | None = None
    edges: tuple[int, ...] = ()  # For a vocabulary: each rank's first token, and then the size.
    ordered_by: "Matrix | None" = None  # For an MLP; see `in_stored_order`.

    @property
    def first(self) -> int:
        return self.edges[self.rank.index]


@dataclass(eq=False, kw_only=True)
class Matrix:
    """One matrix, or a stack of `count` matrices of which a token uses `active`."""

    inputs: int
    outputs: int
    # Each layout lists parts that are joined by rows. The first whose tensors exist is read.
    layouts: tuple[tuple[Part, ...], ...]
    count: int = 1
    active: int = 1  # 0 for a table that is only looked up.
    is_gated: bool = False  # Its outputs are the gates and then the ups.
    role: Role = "plain"
    # With one, the sizes above are the rank's own, while the layouts are still the whole's.
    shard: Shard | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False)  # Set at load, in the back end's own form.
    adapters: Any = field(default=None, repr=False)  # Likewise, if an adapter changes it.

    @property
    def whole(self) -> "Matrix":
        return self.shard.whole if self.shard else self

    @property
    def active_weights(self) -> int:
        """How many weights one token is multiplied by."""
        return self.active * self.inputs * self.outputs


@dataclass(eq=False, kw_only=True)
class Vector:
    """A small tensor that back ends keep flat, in float32."""

    name: str | None  # None stands for ones.
    shape: tuple[int, ...]  # As stored.
    transform: Callable[[Tensor], Tensor] | None = None
    data: Any = field(default=None, repr=False)  # Set at load, in the back end's own form.


def linear_part(module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Part:
    """The weight and any bias of a `torch.nn.Linear`."""
    return Part(name=f"{module}.weight", shape=(outputs, inputs), bias=f"{module}.bias", rows=rows)


def joined(*parts: Part, role: Role = "plain", is_gated: bool = False) -> Matrix:
    """One matrix whose outputs are those of several linear parts, in order."""
    outputs = sum(part.shape[0] if part.rows is None else len(part.rows) for part in parts)
    inputs = parts[0].shape[1]
    return Matrix(inputs=inputs, outputs=outputs, layouts=(parts,), role=role, is_gated=is_gated)


def linear_matrix(module: str, outputs: int, inputs: int, role: Role = "plain") -> Matrix:
    return joined(linear_part(module, outputs, inputs), role=role)
