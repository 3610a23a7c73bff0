"""Rotary position embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.ops.context import TensorContext
from llm.ops.table import op
from llm.weights.specs import Vector


@dataclass(frozen=True, eq=False, kw_only=True)
class Rope:
    """Turns each of a head's first `pairs` dimensions with the one `distance` further on."""

    pairs: int
    distance: int
    frequencies: Vector  # [2, pairs]: for short sequences, then for long ones.
    amplitude: float = 1.0
    short_limit: int | None = None  # With LongRoPE, the longest sequence that counts as short.
    axes: Vector | None = None  # With multimodal RoPE, which position turns each pair.


@op
def rotation(context: TensorContext, rope: Rope) -> Tensor:
    """Each token's cosines, then its sines, in float32. All layers with this RoPE share them."""
    short, long = rope.frequencies.data.view(2, 1, rope.pairs)
    frequencies = long.where(context.inputs.is_long[:, None] != 0, short)
    positions = context.inputs.positions[:, None]
    if rope.axes and (by_axis := context.media.rope_positions) is not None:
        positions = torch.tensor(by_axis, device=positions.device)[:, rope.axes.data.long()]
    angles = positions.float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude


def rotate(heads: Tensor, rope: Rope, cosines_and_sines: Tensor) -> Tensor:
    """`heads` is [token, head, dim], in float32."""
    cos, sin = cosines_and_sines[:, None].chunk(2, dim=-1)
    rest = heads.shape[-1] - rope.distance - rope.pairs
    widths = [rope.pairs, rope.distance - rope.pairs, rope.pairs, rest]
    first, between, second, after = torch.split(heads, widths, dim=-1)
    parts = [first * cos - second * sin, between, second * cos + first * sin, after]
    return torch.cat([part for part in parts if part.shape[-1]], dim=-1)
