"""RMS and layer normalization."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from llm.ops.context import TensorContext
from llm.ops.rows import added
from llm.ops.table import op
from llm.rank import Rank
from llm.weights.specs import Vector


class Spread(NamedTuple):
    """The columns of so many neighbouring ranks are normalized together."""

    rank: Rank
    ranks: int


@dataclass(frozen=True)
class Norm:
    weight: Vector  # As wide as the input.
    epsilon: float
    group: int | None = None  # Each run of this many columns is normalized alone.
    spread: Spread | None = None  # Only for `rms_norm_across_ranks`.


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector | None
    epsilon: float


def normalized(x: Tensor, epsilon: float) -> Tensor:
    """In float32, over the last dimension, without weights."""
    return functional.rms_norm(x.float(), [x.shape[-1]], None, epsilon)


@op
def rms_norm(context: TensorContext, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
    groups = x.reshape(len(x), x.shape[1] // (norm.group or x.shape[1]), norm.group or x.shape[1])
    result = normalized(groups, norm.epsilon).flatten(1) * norm.weight.data
    return added(onto, result.to(x.dtype))


@op
def layer_norm(
    context: TensorContext, x: Tensor, norm: LayerNorm, in_place: bool = False
) -> Tensor:
    """With `in_place` it may overwrite `x`, and its result can be a residual stream."""
    bias = norm.bias.data if norm.bias else None
    result = functional.layer_norm(x.float(), x.shape[1:], norm.weight.data, bias, norm.epsilon)
    return result.to(x.dtype)
