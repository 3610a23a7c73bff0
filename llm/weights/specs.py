"""The weights that a block can declare: their shapes, and where they lie in a checkpoint.

Names are relative to the text model's root, such as `model.`, which the reader finds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

# A `precise` matrix is never quantized, and a `vocabulary` one keeps at least 8 bits.
Role = Literal["plain", "precise", "vocabulary"]


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    """Some rows of a matrix, as one stored tensor gives them.

    For a stack of matrices, either `name` has `{}` for each one's number, or the tensor is
    [matrix, outputs, inputs] after `view`.
    """

    name: str
    shape: tuple[int, ...]  # As stored.
    may_be_transposed: bool = False  # Told by its shape, so a square one is taken as it is.
    bias: str | None = None  # The name of a bias, which is used if the checkpoint has it.
    view: Callable[[Tensor], Tensor] | None = None  # Should not copy: a stack can be gigabytes.
    rows: Tensor | None = None  # Picks and orders the outputs.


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
    data: Any = field(default=None, repr=False)  # Set at load, in the back end's own form.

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
