"""GPTQ: `qweight` is [input * bits / 32, output], and `g_idx` gives each input's group."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import torch

from llm.weights.formats.base import (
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
from llm.weights.formats.integers import (
    WORD_BITS,
    integer_weight,
    packed_codes,
    take_input_order,
    unpack,
    word_count,
)
from llm.weights.quantized import Quantized

_WIDTHS = (2, 3, 4, 8)
_VERSIONS = {"gptq": 1, "gptq_v2": 2}


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None


class _Settings(msgspec.Struct):
    bits: int
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None  # The newer name for `checkpoint_format`.
    pack_dtype: str | None = None
    dynamic: dict[str, _Override | bool | None] | None = None  # Other sizes for some modules.


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    layout = (settings.checkpoint_format or settings.format or "gptq").lower()
    if layout not in _VERSIONS:
        raise unsupported("GPTQ's format", layout, _VERSIONS)
    if settings.pack_dtype not in (None, "int32", "torch.int32"):
        raise unsupported("GPTQ's pack_dtype", settings.pack_dtype, ["int32"])
    refuse_features("GPTQ", section, ("is_marlin_format", "rotation", "adapter"))
    overrides = [each for each in (settings.dynamic or {}).values() if isinstance(each, _Override)]
    return with_sizes(
        distinct_schemes([settings.bits, *(each.bits for each in overrides if each.bits)]),
        distinct_schemes(
            [settings.group_size, *(each.group_size for each in overrides if each.group_size)]
        ),
        version=_VERSIONS[layout],
        is_symmetric=settings.sym,
        needs_order=settings.desc_act and not settings.static_groups,
    )


def with_sizes(
    widths: Collection[int],
    group_sizes: Collection[int],
    *,
    version: int,
    is_symmetric: bool,
    needs_order: bool = False,
) -> Format:
    if others := set(widths).difference(_WIDTHS):
        raise unsupported("GPTQ and bits =", min(others), _WIDTHS)
    layout = _Layout(
        widths=widths,
        tiles=[group_tile("GPTQ", size) for size in group_sizes],
        version=version,
        is_symmetric=is_symmetric,
        needs_order=needs_order,
    )
    companions = ("qzeros", "scales", "g_idx")
    return Format(codes=("qweight",), companions=companions, ending="weight", decode=layout.decode)


@dataclass(frozen=True, kw_only=True)
class _Layout:
    widths: Collection[int]
    tiles: Collection[Tile]
    version: int
    is_symmetric: bool
    needs_order: bool

    def decode(self, stored: StoredWeight) -> Quantized:
        words = stored.take("qweight", [torch.int32], ndims=[2])
        scales = stored.take_scales("scales", ndims=[2])
        packed_zeros = stored.take("qzeros", [torch.int32], ndims=[2])
        outputs = words.shape[1]
        # The zero points are packed along the outputs, so their shape tells this weight's bits.
        fitting = [n for n in self.widths if word_count(outputs, n) == packed_zeros.shape[1]]
        if len(fitting) != 1:
            raise stored.misshapen("qzeros", packed_zeros)
        [bits] = fitting
        inputs, spare_bits = divmod(len(words) * WORD_BITS, bits)
        if spare_bits:
            raise stored.misshapen("qweight", words)
        shape = (outputs, inputs)
        scale = stored.find_tile("scales", scales.T, shape, self.tiles).spread(scales.T, shape)
        if len(packed_zeros) != len(scales):
            raise stored.misshapen("qzeros", packed_zeros)
        zeros = unpack(packed_zeros, bits, outputs).T
        if self.version == 1:  # It stores each zero point less one, so that 0 wraps around.
            zeros = zeros + 1 & (1 << bits) - 1
        middle = 1 << bits - 1
        if self.is_symmetric and any((zeros == middle + off).all() for off in (-1, 1)):
            raise stored.error(
                "qzeros", f"is off by one for GPTQ v{self.version}, which the config states"
            )
        if self.needs_order and len(scales) > 1 and not stored.has("g_idx"):
            raise stored.error("g_idx", "is missing, though the config sets desc_act")
        order = take_input_order(stored, "g_idx", inputs, scale.span)
        return integer_weight("GPTQ", packed_codes(words, bits, order), scale, zeros, order)
