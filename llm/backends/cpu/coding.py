"""Works out where the bits of a file's blocks go in the coded panels of kernels/coded.h."""

from ctypes import addressof
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm.backends.cpu.library import KernelLibrary
from llm.weights.quantized import BlockFormat, Field

# Matches the enum in kernels/abi.h. A signed number has its sign flipped, and so is unsigned.
KINDS = ("unsigned", "table", "float32", "bfloat16", "float16", "e4m3", "e8m0")

_WORD_BITS, _QUAD = 32, 4
_BYTE_LEVELS = 256

Positions = NDArray[np.int64]  # [number, bit], within one output's superblock.


class Coding:
    """One format's `Coding` struct, and the moves that repack its blocks."""

    def __init__(self, block_format: BlockFormat, library: KernelLibrary) -> None:
        self.format = block_format
        self._structs, self._layout = library.structs, library.layout
        self._blocks = self._layout.superblock // block_format.block_size
        self.superblock_bytes = self._blocks * block_format.block_bytes
        self._struct = struct = self._structs.Coding()
        self.address = addressof(struct)
        self._targets: dict[Field, Positions] = {}
        self._flipped: list[Positions] = []
        fields = self._place_header()
        struct.scales = self._product([fields[each] for each in block_format.scales], 1)
        offsets = [fields[each] for each in block_format.offsets]
        struct.offsets = self._product(offsets, block_format.offset_sign)
        widest = self._layout.superblock if block_format.has_floats else self._layout.unit
        struct.group = min([widest, *(each.span for each in fields.values())])
        self._place_codes(block_format.codes)
        self.moves = self._merged_moves()
        words = struct.header_words + self._layout.superblock * struct.bits // _WORD_BITS
        self.flips = np.zeros(words, np.uint32)
        for flipped in self._flipped:
            np.bitwise_xor.at(self.flips, flipped // _WORD_BITS, _masks(flipped))

    def _place_header(self) -> dict[Field, Any]:
        """The widest numbers go first, so that none lies across two words."""
        block_format, fields, start = self.format, {}, 0
        distinct = dict.fromkeys((*block_format.scales, *block_format.offsets))
        for field in sorted(distinct, key=lambda each: -each.bits):
            width, count = 1 << (field.bits - 1).bit_length(), field.count * self._blocks
            self._targets[field] = start + np.arange(count)[:, None] * width + np.arange(field.bits)
            kind, zero = self._without_sign(field)
            span = block_format.block_size // field.count
            fields[field] = self._structs.Field(start, width, kind, zero, span)
            start += count * width
        self._struct.header_words = -(-start // _WORD_BITS)
        return fields

    def _product(self, fields: list[Any], sign: int) -> Any:
        absent = self._structs.Field(span=self._layout.superblock)
        fine, coarse, *_ = sorted([*fields, absent, absent], key=lambda each: each.span)
        return self._structs.Product(fine, coarse, sign)

    def _place_codes(self, codes: Field) -> None:
        struct = self._struct
        positions = _code_positions(codes.bits, self._layout.superblock, self._layout.unit)
        self._targets[codes] = struct.header_words * _WORD_BITS + positions
        struct.bits = codes.bits
        struct.kind, zero = self._without_sign(codes)
        if self.format.has_floats:
            return
        levels = np.array(codes.levels or range(-zero, 2**codes.bits - zero))
        struct.base, struct.largest_code = levels.min(), np.ptp(levels)
        if struct.largest_code >= _BYTE_LEVELS // 2 and self._layout.wide_codes_are_signed:
            struct.base += _BYTE_LEVELS // 2
            self._flipped += [] if codes.levels else [self._targets[codes][:, -1]]
        self._levels = (levels - struct.base).astype(np.uint8)
        struct.levels = self._levels.ctypes.data

    def _without_sign(self, field: Field) -> tuple[int, int]:
        """Returns the kind and the zero that C reads it with."""
        if field.kind != "signed":
            return KINDS.index(field.kind), field.zero
        self._flipped.append(self._targets[field][:, -1])
        return KINDS.index("unsigned"), 1 << field.bits - 1

    def _sources(self, field: Field) -> Positions:
        planes = [np.add.outer(starts, np.arange(bits)) for bits, starts in field.planes]
        firsts = np.arange(self._blocks) * self.format.block_bytes * 8
        positions: Positions = np.add.outer(firsts, np.hstack(planes))
        return positions.reshape(-1, field.bits)

    def _merged_moves(self) -> NDArray[np.uint32]:
        """`BitMove`s in the order of their targets. Bits that go the same way share one."""
        sources = np.concatenate([self._sources(each).ravel() for each in self._targets])
        targets = np.concatenate([each.ravel() for each in self._targets.values()])
        ways = [targets // _WORD_BITS, sources // _WORD_BITS, (targets - sources) % _WORD_BITS]
        (target, source, rotation), way = np.unique(ways, axis=1, return_inverse=True)
        masks = np.zeros(len(target), np.uint32)
        np.bitwise_or.at(masks, way.ravel(), _masks(targets))
        return np.column_stack([source, target, rotation, masks]).astype(np.uint32)


@cache
def coding_for(block_format: BlockFormat, library: KernelLibrary) -> Coding:
    return Coding(block_format, library)


def _masks(positions: Positions) -> NDArray[np.uint32]:
    return (1 << positions % _WORD_BITS).astype(np.uint32)


def _code_positions(bits: int, count: int, unit: int) -> Positions:
    """As `load_codes` in kernels/coded.h reads them. Whole bytes simply follow each other."""
    inputs = np.arange(count)[:, None]
    if bits >= 8:
        return inputs * bits + np.arange(bits)
    low, quad, planes = 4 if bits >= 4 else 2, inputs % unit // _QUAD, []
    for first_word, width in ((0, low), (low, bits - low)):
        word = inputs // unit * bits + first_word + quad * width // 8
        planes.append(word * _WORD_BITS + inputs % _QUAD * 8 + quad * width % 8 + np.arange(width))
    return np.hstack(planes)
