"""The one layout in which a card holds every quantized form, and how blocks are moved into it.

An output's bits become a list of 32-bit words: its codes, then its scales and offsets. A field is
cut into planes whose widths are powers of two, so no number crosses a word and no bit is padding.
The words of `PANEL` outputs are interleaved, so that a warp reads neighbouring addresses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llm.weights.quantized import E2M1_LEVELS, BlockFormat, Field

PANEL = 64
RUN = 32  # The inputs that one thread decodes together. Every block is a multiple of it.
_WORD_BITS = 32
# An integer's bits are a subnormal float's. A small float has a smaller bias than float32's 127.
_EXPONENTS = {"unsigned": 149, "table": 149, "e4m3": 120, "e2m1": 127}


@dataclass(frozen=True)
class PackedPlane:
    bits: int
    lowest: int  # Which bit of the number is this plane's lowest.
    start: int  # In words.


@dataclass(frozen=True)
class PackedField:
    planes: tuple[PackedPlane, ...]
    span: int  # The inputs that share a number.
    kind: str  # A `Kind` other than `signed`, or `e2m1`.
    # A number is its bits, taken as a float32, times 2 ** exponent, minus the zero.
    exponent: int
    zero: int
    tables: tuple[int, ...]  # The levels plus 128, as the bytes of two 64-bit numbers.


@dataclass(frozen=True)
class Layout:
    """Kernels are compiled for one."""

    runs: int
    words: int  # Of one output.
    codes: PackedField
    scales: tuple[PackedField, ...]
    offsets: tuple[PackedField, ...]
    offset_sign: int


class Section(NamedTuple):
    """Neighbouring outputs of a matrix that share a format and an order of inputs."""

    outputs: slice
    layout: Layout
    words: Tensor  # int32 [matrix, panel, word, output]
    input_order: Tensor | None  # [matrix, stored column]

    @property
    def width(self) -> int:
        return int(self.outputs.stop - self.outputs.start)


class PackedLinear(NamedTuple):
    """The `data` of a matrix, or of a stack, that stays quantized."""

    sections: list[Section]
    bias: Tensor | None  # Each matrix's outputs after the last one's.
    dtype: torch.dtype  # That of the activations.


def layout_of(block_format: BlockFormat, inputs: int) -> Layout:
    packed, words = {}, 0
    for field in _distinct_fields(block_format):
        span, planes = block_format.block_size // field.count, []
        for bits, lowest in _planes(field):
            planes.append(PackedPlane(bits, lowest, words))
            words += -(-inputs // span * bits // _WORD_BITS)
        packed[field] = _packed_field(field, tuple(planes), span)
    return Layout(
        runs=inputs // RUN,
        words=words,
        codes=packed[block_format.codes],
        scales=tuple(packed[each] for each in block_format.scales),
        offsets=tuple(packed[each] for each in block_format.offsets),
        offset_sign=block_format.offset_sign,
    )


def pack(block_format: BlockFormat, blocks: Tensor) -> Tensor:
    """[..., block, byte] to [..., word], on the blocks' device."""
    words = []
    for field in _distinct_fields(block_format):
        numbers = field.read_bits(blocks).flatten(-2)
        if field.kind == "signed":
            numbers ^= 1 << field.bits - 1
        for bits, lowest in _planes(field):
            plane = numbers if bits == field.bits else numbers >> lowest & (1 << bits) - 1
            shifts = torch.arange(0, _WORD_BITS, bits, dtype=torch.int32, device=blocks.device)
            padded = functional.pad(plane, (0, -plane.shape[-1] % len(shifts)))
            shifted = torch.unflatten(padded, -1, (-1, len(shifts))) << shifts
            words.append(shifted.sum(-1, dtype=torch.int32))
    return torch.cat(words, dim=-1)


def _distinct_fields(block_format: BlockFormat) -> list[Field]:
    """A scale that also multiplies the offsets is kept once."""
    return list(dict.fromkeys((block_format.codes, *block_format.scales, *block_format.offsets)))


def _planes(field: Field) -> list[tuple[int, int]]:
    """Each one's width and lowest bit. The widest holds the number's low bits."""
    widths = [bits for bits in (32, 16, 8, 4, 2, 1) if field.bits & bits]
    return [(bits, sum(widths[:index])) for index, bits in enumerate(widths)]


def _packed_field(field: Field, planes: tuple[PackedPlane, ...], span: int) -> PackedField:
    kind: str = field.kind
    zero, tables = field.zero, list[int]()
    if kind == "signed":  # `pack` flips its sign bit.
        kind, zero = "unsigned", 1 << field.bits - 1
    elif kind == "table" and field.levels == E2M1_LEVELS:
        kind = "e2m1"  # As a small float, it takes half the instructions.
    elif kind == "table":
        zero, levels = 128, bytes(level + 128 for level in field.levels)
        tables = [int.from_bytes(half, "little") for half in (levels[:8], levels[8:])]
    exponent, zero = (-zero, 0) if kind == "e8m0" else (_EXPONENTS.get(kind, 0), zero)
    return PackedField(
        planes=planes, span=span, kind=kind, exponent=exponent, zero=zero, tables=tuple(tables)
    )
