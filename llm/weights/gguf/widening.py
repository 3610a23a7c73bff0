"""Turns the types that no `BlockFormat` can describe into 4-bit table codes, without rounding.

Their weights are small integers from a codebook, times scales. So the `gguf` package decodes the
weights, and dividing those by the scales gives the integers back.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from llm.weights.gguf.types import TensorType, half
from llm.weights.quantized import (
    BlockFormat,
    Codes,
    Deferred,
    Factor,
    Field,
    Quantized,
    assemble,
    plane,
)

_WEIGHTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class _Codebook:
    """A weight is one of `levels`, times `scale` / `divisor`, times 2 * `step` + 1."""

    levels: tuple[int, ...]
    divisor: int
    step: Field | None = None
    scale: Field = half(0)  # noqa: RUF009


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return (*magnitudes, *(-each for each in magnitudes))


def _bits(bits: int, starts: list[int] | range) -> Field:
    """Takes one bit at a time, since a number may lie in two bytes."""
    return Field(tuple(plane(1, (start + bit for start in starts)) for bit in range(bits)))


_IQ1, _IQ2 = _signed(1, 7, 9), _signed(8, 25, 43)
_CODEBOOKS = {
    "IQ1_S": _Codebook(_IQ1, 8, _bits(3, range(8 * 34 + 12, 8 * 50, 16))),
    "IQ1_M": _Codebook(
        _IQ1,
        8,
        _bits(3, [8 * 48 + i // 4 * 16 + i % 4 * 3 for i in range(16)]),
        scale=Field(tuple(plane(4, [8 * 48 + 16 * i + 12]) for i in range(4)), "float16"),
    ),
    "IQ2_XXS": _Codebook(_IQ2, 8, _bits(4, range(8 * 2 + 60, 8 * 66, 64))),
    "IQ2_XS": _Codebook(_IQ2, 8, _bits(4, range(8 * 66, 8 * 74, 4))),
    "IQ2_S": _Codebook(_IQ2, 8, _bits(4, range(8 * 74, 8 * 82, 4))),
    "IQ3_XXS": _Codebook(
        _signed(4, 12, 20, 28, 36, 44, 52, 62), 4, _bits(4, range(8 * 66 + 28, 8 * 98, 32))
    ),
    "IQ3_S": _Codebook(_signed(*range(1, 16, 2)), 1, _bits(4, range(8 * 106, 8 * 110, 4))),
    "TQ1_0": _Codebook((-1, 0, 1), 1, scale=half(52)),
}


def is_widened(kind: TensorType) -> bool:
    return kind.name in _CODEBOOKS


def widened_block_bytes(kind: TensorType) -> int:
    return _widened_format(kind).block_bytes


def widen(kind: TensorType, blocks: Tensor) -> Quantized:
    """`blocks` is [..., block, byte]."""
    block_format = _widened_format(kind)

    def read(outer: slice, own: slice) -> Tensor:
        wanted = blocks[outer, ..., own, :]
        rows = wanted.reshape(-1, *wanted.shape[-2:])
        step = -(-_WEIGHTS_AT_ONCE // (rows.shape[1] * kind.block_size))
        result = rows.new_empty(*rows.shape[:2], block_format.block_bytes)
        for some, target in zip(torch.split(rows, step), torch.split(result, step), strict=True):
            target.copy_(_widen_rows(kind, some.contiguous()).blocks)
        return result.view(*wanted.shape[:-1], -1)

    return Quantized(block_format, Deferred((*blocks.shape[:-1], block_format.block_bytes), read))


@cache
def _widened_format(kind: TensorType) -> BlockFormat:
    return _widen_rows(kind, torch.zeros(1, 1, kind.block_bytes, dtype=torch.uint8)).format


def _widen_rows(kind: TensorType, rows: Tensor) -> Quantized:
    import gguf  # Most files never need it, and it is slow to import.

    book = _CODEBOOKS[kind.name]
    decoded = gguf.dequantize(rows.flatten(1).numpy(), gguf.GGMLQuantizationType[kind.name])
    weights = torch.from_numpy(decoded)
    scales = book.scale.read(rows).flatten(1) / book.divisor
    factors = [Factor(scales, kind.block_size // book.scale.count)]
    if book.step:
        steps = (2 * book.step.read_bits(rows) + 1).flatten(1).to(torch.uint8)
        factors.append(Factor(steps, kind.block_size // book.step.count))
    for values, span in factors:
        weights.view(len(rows), -1, span).div_(values[..., None])
    code_of = torch.zeros(256, dtype=torch.uint8)
    code_of[torch.tensor(book.levels)] = torch.arange(len(book.levels), dtype=torch.uint8)
    # Where a scale is zero, any code will do.
    codes = code_of[weights.nan_to_num_(0, 0, 0).int()]
    levels = book.levels + (0,) * (16 - len(book.levels))
    packed = Codes(codes[:, ::2] | codes[:, 1::2] << 4, bits=4, kind="table", levels=levels)
    return assemble(kind.name, packed, factors)
