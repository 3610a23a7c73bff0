"""GGUF's tensor types, and where the bits of their blocks lie."""

from typing import NamedTuple

import torch

from llm.weights.quantized import E2M1_LEVELS, BlockFormat, Field, Plane, back_to_back, plane


class TensorType(NamedTuple):
    name: str
    block_size: int
    block_bytes: int


def strided(byte: int, count: int, bits: int, stride: int) -> Plane:
    """Numbers fill the lowest bits of `stride` bytes, then the next bits, then the next bytes."""
    per_group = stride * 8 // bits
    places = (divmod(each, per_group) for each in range(count))
    return plane(
        bits, (8 * (byte + group * stride + i % stride) + i // stride * bits for group, i in places)
    )


def half(byte: int) -> Field:
    return Field((back_to_back(byte, 1, 16),), "float16")


def _six_bits(byte: int, nibble: int) -> Field:
    """The eight scales or minimums of Q4_K and Q5_K, whose last four are stored in two pieces."""
    whole = range(8 * byte, 8 * byte + 32, 8)
    low = [*whole, *range(8 * 12 + 4 * nibble, 8 * 16, 8)]
    high = [*(start + 4 for start in whole), *(start + 6 for start in whole)]
    return Field((plane(4, low), plane(2, high)))


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The types whose bytes reach a back end as they are, by their numbers in the file.
_FORMATS = {
    2: BlockFormat(
        name="Q4_0",
        block_bytes=18,
        codes=Field((strided(2, 32, 4, 16),), zero=8),
        scales=(half(0),),
    ),
    3: BlockFormat(
        name="Q4_1",
        block_bytes=20,
        codes=Field((strided(4, 32, 4, 16),)),
        scales=(half(0),),
        offsets=(half(2),),
    ),
    6: BlockFormat(
        name="Q5_0",
        block_bytes=22,
        codes=Field((strided(6, 32, 4, 16), back_to_back(2, 32, 1)), zero=16),
        scales=(half(0),),
    ),
    7: BlockFormat(
        name="Q5_1",
        block_bytes=24,
        codes=Field((strided(8, 32, 4, 16), back_to_back(4, 32, 1))),
        scales=(half(0),),
        offsets=(half(2),),
    ),
    8: BlockFormat(
        name="Q8_0",
        block_bytes=34,
        codes=Field((back_to_back(2, 32, 8),), "signed"),
        scales=(half(0),),
    ),
    10: BlockFormat(
        name="Q2_K",
        block_bytes=84,
        codes=Field((strided(16, 256, 2, 32),)),
        scales=(half(80), Field((plane(4, range(0, 128, 8)),))),
        offsets=(half(82), Field((plane(4, range(4, 128, 8)),))),
        offset_sign=-1,
    ),
    11: BlockFormat(
        name="Q3_K",
        block_bytes=110,
        codes=Field((strided(32, 256, 2, 32), strided(0, 256, 1, 32)), zero=4),
        scales=(half(108), Field((strided(96, 16, 4, 8), strided(104, 16, 2, 4)), zero=32)),
    ),
    12: BlockFormat(
        name="Q4_K",
        block_bytes=144,
        codes=Field((strided(16, 256, 4, 32),)),
        scales=(half(0), _six_bits(4, nibble=0)),
        offsets=(half(2), _six_bits(8, nibble=1)),
        offset_sign=-1,
    ),
    13: BlockFormat(
        name="Q5_K",
        block_bytes=176,
        codes=Field((strided(48, 256, 4, 32), strided(16, 256, 1, 32))),
        scales=(half(0), _six_bits(4, nibble=0)),
        offsets=(half(2), _six_bits(8, nibble=1)),
        offset_sign=-1,
    ),
    14: BlockFormat(
        name="Q6_K",
        block_bytes=210,
        codes=Field((strided(0, 256, 4, 64), strided(128, 256, 2, 32)), zero=32),
        scales=(half(208), Field((back_to_back(192, 16, 8),), "signed")),
    ),
    20: BlockFormat(
        name="IQ4_NL",
        block_bytes=18,
        codes=Field((strided(2, 32, 4, 16),), "table", levels=_IQ4_LEVELS),
        scales=(half(0),),
    ),
    23: BlockFormat(
        name="IQ4_XS",
        block_bytes=136,
        codes=Field((strided(8, 256, 4, 16),), "table", levels=_IQ4_LEVELS),
        scales=(half(0), Field((back_to_back(4, 8, 4), back_to_back(2, 8, 2)), zero=32)),
    ),
    35: BlockFormat(
        name="TQ2_0",
        block_bytes=66,
        codes=Field((strided(0, 256, 2, 32),), zero=1),
        scales=(half(64),),
    ),
    39: BlockFormat(
        name="MXFP4",
        block_bytes=17,
        codes=Field((strided(1, 32, 4, 16),), "table", levels=E2M1_LEVELS),
        scales=(Field((back_to_back(0, 1, 8),), "e8m0", zero=1),),
    ),
}
FORMATS: dict[str, BlockFormat] = {each.name: each for each in _FORMATS.values()}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# For a matrix of F16 that bfloat16 would round.
FLOAT16 = BlockFormat(
    name="F16", block_bytes=64, codes=Field((back_to_back(0, 32, 16),), "float16")
)

# Every type that loads. Those in neither `FLOATS` nor `FORMATS` are widened.
TYPES: dict[int, TensorType] = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    29: TensorType("IQ1_M", 256, 56),
    34: TensorType("TQ1_0", 256, 54),
} | {number: TensorType(x.name, x.block_size, x.block_bytes) for number, x in _FORMATS.items()}
