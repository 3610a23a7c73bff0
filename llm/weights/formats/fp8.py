"""FP8: E4M3 codes, with a scale for each tensor, output or block."""

from collections.abc import Collection, Sequence
from functools import partial

import msgspec
import torch
from torch import Tensor

from llm.weights.formats.base import (
    FLOATS,
    PER_CHANNEL,
    PER_TENSOR,
    Format,
    Section,
    StoredWeight,
    Tile,
    parse,
    unsupported,
)
from llm.weights.quantized import BLOCK_SIZES, Codes, Quantized, assemble

E4M3 = torch.float8_e4m3fn
_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)


class _Settings(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None
    fmt: str | None = None
    expert_dtype: str | None = None


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    if settings.fmt and settings.fmt.lower() not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise unsupported("FP8's fmt", settings.fmt, ["e4m3"])
    if settings.expert_dtype and settings.expert_dtype.lower() != "fp8":
        raise unsupported("FP8's expert_dtype", settings.expert_dtype, ["fp8"])
    if block := settings.weight_block_size:
        return _with_tiles(block_tile("FP8", block, BLOCK_SIZES[-1]))
    return _with_tiles(PER_TENSOR, PER_CHANNEL)


def fbgemm_from_config(section: Section) -> Format:
    return _with_tiles(PER_CHANNEL)


def _with_tiles(*tiles: Tile) -> Format:
    decode = partial(_decode, tiles=tiles)
    return Format(codes=("",), companions=("_scale", "_scale_inv"), decode=decode)


def block_tile(method: str, block: Sequence[int], multiple: int) -> Tile:
    if len(block) != 2 or min(block) <= 0 or block[1] % multiple:
        raise unsupported(f"{method} in blocks of", list(block), [f"[n, {multiple} * m]"])
    return Tile(*block)


def _decode(stored: StoredWeight, tiles: Collection[Tile]) -> Quantized:
    # Whatever its name says, `_scale_inv` is multiplied by, as `_scale` is.
    suffix = "_scale_inv" if stored.has("_scale_inv") else "_scale"
    return fp8_weight(stored, stored.take("", [E4M3], ndims=[2, 3]), suffix, tiles)


def fp8_weight(
    stored: StoredWeight, codes: Tensor, suffix: str, tiles: Collection[Tile]
) -> Quantized:
    """`suffix` is that of the scales."""
    scales = stored.take_scales(suffix, _SCALE_DTYPES)
    if stored.is_transposed(codes.shape):
        codes = codes.mT
        # FBGEMM has the scales of the outputs along either axis, so a single row or column stays.
        if scales.ndim == 3:
            scales = scales.flatten(1) if 1 in scales.shape[1:] else scales.mT
    scale = stored.find_tile(suffix, scales, codes.shape, tiles).spread(scales, codes.shape)
    return assemble("FP8", Codes(codes.view(torch.uint8), 8, "e4m3"), [scale])
