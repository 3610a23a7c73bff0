"""NVIDIA's Model Optimizer: FP8 with `weight_scale`, and NVFP4 with `weight_scale_2` as well."""

from collections.abc import Collection
from functools import partial

import msgspec
import torch

from llm.weights.formats.base import (
    PER_CHANNEL,
    PER_TENSOR,
    Format,
    Section,
    StoredWeight,
    Tile,
    parse,
    refuse_features,
    unsupported,
)
from llm.weights.formats.fp4 import NVFP4_TILE, nvfp4_weight
from llm.weights.formats.fp8 import E4M3, fp8_weight
from llm.weights.quantized import Quantized

_FP8_TILES = {
    "FP8": PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL,
    "FP8_PB_WO": Tile(128, 128),
    "MXFP8": Tile(1, 32),
}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"


class _Layer(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV cache is quantized.
    group_size: int | None = None


class _Settings(_Layer):
    quantized_layers: dict[str, _Layer] | None = None


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    tiles = set()
    for layer in (settings, *(settings.quantized_layers or {}).values()):
        algorithm = (layer.quant_algo or _MIXED).upper()
        if algorithm in _FP8_TILES:
            tiles.add(_FP8_TILES[algorithm])
        elif algorithm not in (*_NVFP4, _MIXED):
            raise unsupported("ModelOpt's quant_algo", layer.quant_algo, [*_FP8_TILES, *_NVFP4])
        elif algorithm in _NVFP4 and layer.group_size not in (None, NVFP4_TILE.inputs):
            raise unsupported("NVFP4 in groups of", layer.group_size, [NVFP4_TILE.inputs])
    refuse_features("ModelOpt", section, ("pre_quant_scale", "has_zero_point"))
    decode = partial(_decode, fp8_tiles=tiles)
    return Format(codes=("",), companions=("_scale", "_scale_2"), decode=decode)


def _decode(stored: StoredWeight, fp8_tiles: Collection[Tile]) -> Quantized:
    codes = stored.take("", (E4M3, torch.uint8), ndims=[2])
    if codes.dtype == E4M3:
        return fp8_weight(stored, codes, "_scale", fp8_tiles)
    return nvfp4_weight(stored, codes, "_scale_2", divides=False)
