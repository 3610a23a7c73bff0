"""compressed-tensors, which llm-compressor writes: integers, FP8, MXFP4 and NVFP4.

A config has groups of modules, each with a scheme. A weight's dtypes and shapes tell its scheme.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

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
    distinct_schemes,
    group_tile,
    parse,
    refuse_features,
    unsupported,
)
from llm.weights.formats.fp4 import MXFP4_TILE, NVFP4_TILE, mxfp4_weight, nvfp4_weight
from llm.weights.formats.fp8 import E4M3, block_tile, fp8_weight
from llm.weights.formats.integers import (
    as_bytes,
    integer_weight,
    packed_codes,
    take_input_order,
    unpack,
    word_count,
)
from llm.weights.quantized import BLOCK_SIZES, SHORTEST_SPAN, Codes, Quantized

_METHOD = "compressed-tensors"
_WIDTHS = {"int": (2, 3, 4, 5, 6, 8), "float": (4, 8)}
_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_COMPANIONS = ("_scale", "_zero_point", "_g_idx", "_shape", "_global_scale")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None  # Older configs write it as "128x128".
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None


class _Scheme(NamedTuple):
    type: str
    bits: int
    tile: Tile
    is_symmetric: bool
    needs_order: bool


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    refuse_features(_METHOD, section, ("transform_config", "moe_sparsity_config"))
    # A dense sparsity format only reports that many of the stored weights are zero.
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        raise unsupported(f"{_METHOD} and the sparsity format", sparsity)
    schemes = []
    for group in (settings.config_groups or {}).values():
        if group.weights:
            layout = group.format or settings.format
            if layout and layout.lower() not in _LAYOUTS:
                raise unsupported(f"{_METHOD} in the format", layout)
            schemes.append(_scheme(group.weights))
    decode = partial(_decode, schemes=distinct_schemes(schemes))
    return Format(codes=("", "_packed"), companions=_COMPANIONS, decode=decode)


def _scheme(weights: _Weights) -> _Scheme:
    kind, bits = weights.type.lower(), weights.num_bits
    if kind not in _WIDTHS:
        raise unsupported(f"{_METHOD} and type =", weights.type, _WIDTHS)
    if bits not in _WIDTHS[kind]:
        raise unsupported(f"{_METHOD} and {kind} num_bits =", bits, _WIDTHS[kind])
    tile = _tile(weights, BLOCK_SIZES[-1] if (kind, bits) == ("float", 8) else SHORTEST_SPAN)
    if (kind, bits) == ("float", 4) and tile not in (MXFP4_TILE, NVFP4_TILE):
        raise unsupported("FP4 in groups of", tile.inputs, [NVFP4_TILE.inputs, MXFP4_TILE.inputs])
    needs_order = str(weights.actorder).lower() in ("true", "group", "dynamic")
    if kind == "float" and (needs_order or not weights.symmetric):
        raise unsupported(f"{_METHOD}, floats and", "actorder" if needs_order else "zero points")
    return _Scheme(
        type=kind, bits=bits, tile=tile, is_symmetric=weights.symmetric, needs_order=needs_order
    )


def _tile(weights: _Weights, multiple: int) -> Tile:
    strategy = (weights.strategy or ("group" if weights.group_size else "tensor")).lower()
    if strategy in ("tensor", "channel"):
        return PER_TENSOR if strategy == "tensor" else PER_CHANNEL
    if strategy in ("group", "tensor_group"):
        return group_tile(_METHOD, weights.group_size or 0, multiple)
    if strategy != "block":
        raise unsupported(f"{_METHOD} and the strategy", weights.strategy)
    block = weights.block_structure or []
    if isinstance(block, str):
        block = parse(block.split("x"), list[int])
    return block_tile(_METHOD, block, multiple)


def _decode(stored: StoredWeight, schemes: Collection[_Scheme]) -> Quantized:
    if stored.has("_packed"):
        codes = stored.take("_packed", (torch.int32, torch.uint8), ndims=[2])
    else:
        codes = stored.take("", (E4M3, torch.int8), ndims=[2, 3])
    if codes.dtype in (torch.int32, torch.int8):
        return _decode_integers(stored, codes, [each for each in schemes if each.type == "int"])
    # Some writers keep these, though they say nothing about floats.
    if stored.has("_shape"):
        stored.take("_shape", (torch.int32, torch.int64))
    if stored.has("_zero_point") and stored.take("_zero_point", (E4M3, *FLOATS)).float().any():
        raise stored.error("_zero_point", "is not zero, though the weight is of floats")
    bits = 8 if codes.dtype == E4M3 else 4
    tiles = [each.tile for each in schemes if (each.type, each.bits) == ("float", bits)]
    if bits == 8:
        return fp8_weight(stored, codes, "_scale", tiles)
    if stored.has("_global_scale") or MXFP4_TILE not in tiles:
        return nvfp4_weight(stored, codes, "_global_scale", divides=True)
    return mxfp4_weight(stored, codes, "_scale")


def _decode_integers(stored: StoredWeight, data: Tensor, schemes: list[_Scheme]) -> Quantized:
    is_packed, bits, shape = data.dtype == torch.int32, 8, tuple(data.shape)
    if data.ndim != 2:
        raise stored.misshapen("", data)
    if is_packed or stored.has("_shape"):
        shape = tuple(stored.take_shaped("_shape", (torch.int32, torch.int64), [2]).tolist())
        if is_packed:
            schemes = [x for x in schemes if word_count(shape[1], x.bits) == data.shape[1]]
        if shape[0] != len(data) or not (schemes if is_packed else shape == data.shape):
            raise stored.error(
                "_shape", f"says {list(shape)}, which does not fit the codes and the config"
            )
        bits = schemes[0].bits if is_packed else bits
    scales = stored.take_scales("_scale")
    tile = stored.find_tile("_scale", scales, shape, [each.tile for each in schemes])
    scale = tile.spread(scales, shape)
    schemes = [each for each in schemes if each.tile.fits(scales, shape)]
    zeros = None
    if stored.has("_zero_point") or not any(each.is_symmetric for each in schemes):
        zeros = _take_zeros(stored, tile, shape, bits, is_packed)
    if all(each.needs_order for each in schemes) and not stored.has("_g_idx"):
        raise stored.error("_g_idx", "is missing, though the config sets actorder")
    order = take_input_order(stored, "_g_idx", shape[1], scale.span)
    if is_packed:
        codes = packed_codes(data.T, bits, order)
    else:
        codes = Codes(as_bytes(data if order is None else data[:, order]), bits, "signed")
    return integer_weight(_METHOD, codes, scale, zeros, order)


def _take_zeros(
    stored: StoredWeight, tile: Tile, shape: tuple[int, ...], bits: int, is_packed: bool
) -> Tensor:
    """Packing adds half of the range to a signed number, so the zero points must follow suit."""
    zeros = stored.take("_zero_point", (torch.int8, torch.int32) if is_packed else [torch.int8])
    if zeros.dtype == torch.int32:  # They are packed too, along the outputs.
        rows, groups = tile.counts(shape)
        if zeros.shape != (word_count(rows, bits), groups):
            raise stored.misshapen("_zero_point", zeros)
        zeros = unpack(zeros.T, bits, rows).T
    elif not tile.fits(zeros, shape):
        raise stored.misshapen("_zero_point", zeros)
    elif is_packed:
        zeros = (zeros.short() + (1 << bits - 1)).to(torch.uint8)
    return tile.spread(zeros, shape).values
