"""MXFP4 and NVFP4: two E2M1 codes in a byte, with the low nibble first.

Twice an E2M1 number is an integer. So the codes index a table of integers, and a scale is halved.
"""

import torch
from torch import Tensor

from llm.weights.formats.base import Format, Section, StoredWeight, Tile
from llm.weights.quantized import Codes, Factor, Quantized, assemble

MXFP4_TILE = Tile(1, 32)
NVFP4_TILE = Tile(1, 16)
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_MAGNITUDES = 0x77  # The bits of a byte that are not its two signs.
_E8M0 = torch.float8_e8m0fnu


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
    codes = Codes(data, 4, "table", levels=_DOUBLED)
    scale = _take_scale(stored, data, suffix, (torch.uint8, _E8M0), MXFP4_TILE)
    exponents = scale.values.view(torch.uint8)
    # The lowest exponent has none below it. Writers give it to blocks of zeros, where it is moot.
    if exponents.min() == 0:
        lowest = data.unflatten(-1, (-1, 16))[exponents == 0]
        if (lowest & _MAGNITUDES).any():
            half = Factor(torch.full((1, 1), 0.5, dtype=torch.bfloat16), 2 * data.shape[-1])
            return assemble("MXFP4", codes, [scale, half])
    halved = exponents.clamp(min=1).sub_(1).view(_E8M0)
    return assemble("MXFP4", codes, [Factor(halved, scale.span)])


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
    return assemble("NVFP4", Codes(data, 4, "table", levels=_DOUBLED), factors)


def _take_scale(
    stored: StoredWeight, data: Tensor, suffix: str, dtypes: tuple[torch.dtype, ...], tile: Tile
) -> Factor:
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    scales = stored.take_scales(suffix, dtypes)
    return stored.find_tile(suffix, scales, shape, [tile]).spread(scales, shape)
