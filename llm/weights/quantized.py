"""The one form in which every quantized file reaches a back end.

A row of weights is a run of blocks, and a `BlockFormat` says where a block's bits lie. So a file's
bytes need no decoding, and a back end moves them to where its kernels want them without rounding.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# How a number's bits are read. `signed` is two's complement, and `table` an index into `levels`.
Kind = Literal["unsigned", "signed", "table", "float32", "bfloat16", "float16", "e4m3", "e8m0"]

# Kernels take blocks of these sizes, with numbers that each cover a multiple of `SHORTEST_SPAN`.
BLOCK_SIZES = (256, 128, 64, 32)
SHORTEST_SPAN = 16
# The table of MXFP4 and NVFP4: twice the values of E2M1, so that they are integers.
E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_DTYPES: dict[Kind, torch.dtype] = {
    "unsigned": torch.uint8,
    "signed": torch.int8,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_FLOAT_CODES = ("e4m3", "float16")
_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}
# Dequantizing takes several times the memory of its result, so it goes this many weights at a time.
_WEIGHTS_AT_ONCE = 1 << 20


class Plane(NamedTuple):
    """Some neighbouring bits of each number. They lie within one byte, or fill whole bytes."""

    bits: int
    starts: tuple[int, ...]  # For each number, counted in bits from the start of the block.


def plane(bits: int, starts: Iterable[int]) -> Plane:
    return Plane(bits, tuple(starts))


def back_to_back(byte: int, count: int, bits: int) -> Plane:
    return plane(bits, range(8 * byte, 8 * byte + count * bits, bits))


@dataclass(frozen=True)
class Field:
    """Numbers that share a block's weights evenly, in order."""

    planes: tuple[Plane, ...]  # The lowest bits first.
    kind: Kind = "unsigned"
    zero: int = 0  # Subtracted from an `unsigned` number, or from the exponent of an `e8m0`.
    levels: tuple[int, ...] = ()  # Sixteen signed bytes, for a `table` of 4 bits.

    @property
    def count(self) -> int:
        return len(self.planes[0].starts)

    @property
    def bits(self) -> int:
        return sum(each.bits for each in self.planes)

    def read_bits(self, blocks: Tensor) -> Tensor:
        """[..., byte] to [..., number], in int32."""
        numbers, shift = blocks.new_zeros((*blocks.shape[:-1], self.count), dtype=torch.int32), 0
        for bits, starts in self.planes:
            at = torch.tensor(starts, dtype=torch.int32, device=blocks.device)
            for done in range(0, bits, 8):
                width = min(bits - done, 8)
                found = blocks.index_select(-1, (at + done) // 8)
                numbers |= (found >> at % 8 & (1 << width) - 1) << shift
                shift += width
        return numbers

    def read(self, blocks: Tensor) -> Tensor:
        """[..., byte] to [..., number], in float32, which holds each exactly."""
        numbers = self.read_bits(blocks)
        if self.kind == "unsigned":
            return (numbers - self.zero).float()
        if self.kind == "signed":
            sign = 1 << self.bits - 1
            return ((numbers ^ sign) - sign).float()
        if self.kind == "table":
            return torch.tensor(self.levels, dtype=torch.float32, device=blocks.device)[numbers]
        floats = numbers.to(_WORDS[self.bits]).view(_DTYPES[self.kind]).float()
        return floats * 2.0**-self.zero if self.kind == "e8m0" else floats


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    """A weight is its code times its `scales`, plus `offset_sign` times its `offsets`' product.

    Codes are integers of 2 to 6 or 8 bits, a table, or floats in `e4m3` or `float16`. There are at
    most two scales and two offsets. Floats have no offsets, and one scale for a block, or none.
    """

    name: str  # For people to read.
    block_bytes: int
    codes: Field
    scales: tuple[Field, ...] = ()
    offsets: tuple[Field, ...] = ()
    offset_sign: Literal[1, -1] = 1

    @property
    def block_size(self) -> int:
        return self.codes.count

    @property
    def has_floats(self) -> bool:
        return self.codes.kind in _FLOAT_CODES

    def dequantize(self, blocks: Tensor) -> Tensor:
        """[..., byte] to [..., weight], in float32."""
        weights = self.codes.read(blocks)
        if self.scales:
            weights *= self._product(self.scales, blocks)
        if self.offsets:
            weights += self.offset_sign * self._product(self.offsets, blocks)
        return weights

    def _product(self, fields: tuple[Field, ...], blocks: Tensor) -> Tensor:
        count = max(each.count for each in fields)
        first, *others = (x.read(blocks).repeat_interleave(count // x.count, -1) for x in fields)
        return math.prod(others, start=first).repeat_interleave(self.block_size // count, -1)


class Deferred(NamedTuple):
    """Bytes that must be copied out of their file, so only the part that is asked for is."""

    shape: tuple[int, ...]
    read: Callable[[slice, slice], Tensor]  # Takes some of the first axis, and some of the inputs.


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix, or a stack of them. Its blocks always run along the inputs."""

    format: BlockFormat
    stored: Tensor | Deferred  # See `blocks`.
    # If the inputs were reordered before quantizing: for each stored column, the input it meets.
    input_order: Tensor | None = None

    @cached_property
    def blocks(self) -> Tensor:
        """uint8 [..., output, block, byte]. Each output's bytes lie together."""
        return self._read(slice(None), slice(None))

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, blocks, _ = self.stored.shape
        return (*outer, blocks * self.format.block_size)

    def __getitem__(self, index: int | slice | Tensor) -> "Quantized":
        """One matrix of a stack, or some outputs of a matrix."""
        if isinstance(index, slice):
            return replace(self, stored=self._read(index, slice(None)))
        if isinstance(index, int):
            return replace(self, stored=self._read(slice(index, index + 1), slice(None))[0])

        def read(some: slice, blocks: slice) -> Tensor:
            first, end = _bounds(index[some])
            return self._read(slice(first, end), blocks)[index[some] - first]

        return replace(self, stored=Deferred((len(index), *self.stored.shape[1:]), read))

    def blocks_at(self, indices: Tensor) -> Tensor:
        """Some blocks of every output."""
        first, end = _bounds(indices)
        return self._read(slice(None), slice(first, end)).index_select(-2, indices - first)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, inputs = self.blocks.flatten(0, -3), self.shape[-1]
        result, step = torch.empty(len(rows), inputs, dtype=dtype), -(-_WEIGHTS_AT_ONCE // inputs)
        columns = slice(None) if self.input_order is None else self.input_order
        for some, target in zip(torch.split(rows, step), torch.split(result, step), strict=True):
            target[:, columns] = self.format.dequantize(some).flatten(1).to(dtype)
        return result.view(self.shape)

    def _read(self, outer: slice, blocks: slice) -> Tensor:
        if isinstance(self.stored, Tensor):
            return self.stored[outer, ..., blocks, :]
        count, block_count = self.stored.shape[0], self.stored.shape[-2]
        return self.stored.read(slice(*outer.indices(count)), slice(*blocks.indices(block_count)))


def _bounds(indices: Tensor) -> tuple[int, int]:
    return int(indices.min()), int(indices.max()) + 1


Weight = Tensor | Quantized


def dense(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """`dtype` applies to a quantized weight only."""
    return weight.dequantize(dtype) if isinstance(weight, Quantized) else weight


def format_of(weight: Weight) -> BlockFormat | None:
    return weight.format if isinstance(weight, Quantized) else None


class Codes(NamedTuple):
    # uint8 [..., output, byte], back to back with the lowest bits first.
    data: Tensor | Deferred
    bits: int
    kind: Kind = "unsigned"
    zero: int = 0
    levels: tuple[int, ...] = ()


class Factor(NamedTuple):
    values: Tensor  # [..., output, number], or what broadcasts to it. Its dtype gives its kind.
    span: int  # The inputs that share a number: a multiple of `SHORTEST_SPAN`.


def assemble(
    name: str,
    codes: Codes,
    scales: Sequence[Factor],
    offsets: Sequence[Factor] = (),
    offset_sign: Literal[1, -1] = 1,
) -> Quantized:
    """Makes blocks from separate tensors. The inputs must be a multiple of the smallest block."""
    outer, inputs = codes.data.shape[:-1], codes.data.shape[-1] * 8 // codes.bits
    factors = {id(each): each for each in (*scales, *offsets)}  # One that is in both is kept once.
    has_floats = codes.kind in _FLOAT_CODES
    whole = math.gcd(inputs, *(each.span for each in scales if has_floats))
    size = next(each for each in BLOCK_SIZES if whole % each == 0)
    code_bytes = block_bytes = size * codes.bits // 8
    fields = {}
    for key, (values, span) in factors.items():
        count, bits = size // math.gcd(span, size), 8 * values.element_size()
        fields[key] = Field((back_to_back(block_bytes, count, bits),), _KINDS[values.dtype])
        block_bytes += count * values.element_size()

    def read(some: slice, blocks: slice) -> Tensor:
        own_bytes = slice(blocks.start * code_bytes, blocks.stop * code_bytes)
        data = codes.data
        data = (
            data[some, ..., own_bytes] if isinstance(data, Tensor) else data.read(some, own_bytes)
        )
        pieces = [data]
        for values, span in factors.values():
            inputs = torch.arange(blocks.start * size, blocks.stop * size, math.gcd(span, size))
            words = values.view(_WORDS[8 * values.element_size()]).expand(*outer, -1)[some]
            pieces.append(words.index_select(-1, inputs // span).contiguous().view(torch.uint8))
        shape = (*data.shape[:-1], blocks.stop - blocks.start, -1)
        return torch.cat([each.reshape(shape) for each in pieces], dim=-1)

    block_format = BlockFormat(
        name=name,
        block_bytes=block_bytes,
        codes=Field((back_to_back(0, size, codes.bits),), codes.kind, codes.zero, codes.levels),
        scales=tuple(fields[id(each)] for each in scales),
        offsets=tuple(fields[id(each)] for each in offsets),
        offset_sign=offset_sign,
    )
    return Quantized(block_format, Deferred((*outer, inputs // size, block_bytes), read))
