"""MXFP4 and NVFP4: two E2M1 codes in a byte, with the low nibble first.

Twice an E2M1 number is an integer. So the codes index a table of integers, and a scale is halved.
"""

from dataclasses import replace

import torch
from torch import Tensor

from llm.weights.formats.base import Format, Section, StoredWeight, Tile
from llm.weights.quantized import E2M1_LEVELS, Codes, Factor, Quantized, assemble

MXFP4_TILE = Tile(1, 32)
NVFP4_TILE = Tile(1, 16)


def mxfp4_from_config(section: Section) -> Format:
    """gpt-oss's layout, in which `_blocks` is [expert, output, block, 16]."""
    return Format(codes=("_blocks",), companions=("_scales",), decode=_decode_blocks)


def _decode_blocks(stored: StoredWeight) -> Quantized:
    blocks = stored.take("_blocks", [torch.uint8], ndims=[3, 4])
    if blocks.shape[-1] != 16:
        raise stored.misshapen("_blocks", blocks)
    return mxfp4_weight(stored, blocks.flatten(-2), "_scales")


def mxfp4_weight(stored: StoredWeight, data: Tensor, suffix: str) -> Quantized:
    """`suffix` is that of the scales, which are powers of two."""
    codes = Codes(data, 4, "table", levels=E2M1_LEVELS)
    scale = _take_scale(stored, data, suffix, (torch.uint8, torch.float8_e8m0fnu), MXFP4_TILE)
    weight = assemble("MXFP4", codes, [scale])
    halved = replace(weight.format.scales[0], zero=1)
    return replace(weight, format=replace(weight.format, scales=(halved,)))


def nvfp4_weight(
    stored: StoredWeight, data: Tensor, global_suffix: str, *, divides: bool
) -> Quantized:
    """The tensor's one global scale multiplies the scales of its groups, or else `divides` them."""
    scale = _take_scale(stored, data, "_scale", (torch.float8_e4m3fn,), NVFP4_TILE)
    overall = stored.take_scales(global_suffix).float()
    if overall.numel() != 1:
        raise stored.misshapen(global_suffix, overall)
    halved = 0.5 / overall if divides else 0.5 * overall
    if not halved.isfinite():
        raise stored.error(global_suffix, "is zero, though the weights are divided by it")
    factors = [scale, Factor(halved.reshape(1, 1), 2 * data.shape[-1])]
    return assemble("NVFP4", Codes(data, 4, "table", levels=E2M1_LEVELS), factors)


def _take_scale(
    stored: StoredWeight, data: Tensor, suffix: str, dtypes: tuple[torch.dtype, ...], tile: Tile
) -> Factor:
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    scales = stored.take_scales(suffix, dtypes)
    return stored.find_tile(suffix, scales, shape, [tile]).spread(scales, shape)
