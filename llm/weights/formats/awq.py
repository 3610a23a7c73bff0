"""AWQ in its GEMM layout: `qweight` is [input, output / 8], with the nibbles interleaved."""

from collections.abc import Collection
from functools import partial

import msgspec
import torch
from torch import Tensor

from llm.weights.formats.base import (
    Format,
    Section,
    StoredWeight,
    Tile,
    group_tile,
    parse,
    refuse_features,
    unsupported,
)
from llm.weights.formats.integers import as_bytes, integer_weight
from llm.weights.quantized import Codes, Deferred, Quantized

_BITS = 4
# Of a word's eight outputs: the byte that each lies in, and whether it is the high nibble.
_BYTE = torch.tensor([0, 2, 0, 2, 1, 3, 1, 3])
_IS_HIGH = torch.tensor([0, 0, 1, 1, 0, 0, 1, 1])


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    # AutoAWQ's own quant_config.json has these two instead.
    w_bit: int | None = None
    q_group_size: int | None = None
    version: str | None = None
    format: str | None = None  # The newer name for `version`.
    backend: str | None = None


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    for version in (settings.version, settings.format):
        if version and version.lower() != "gemm":
            raise unsupported("AWQ's version", version, ["gemm"])
    if (settings.backend or "").lower() == "llm-awq":
        raise unsupported("AWQ's backend", settings.backend)
    refuse_features("AWQ", section, ("rotation", "adapter"))
    return with_sizes(
        [settings.w_bit or settings.bits], [settings.q_group_size or settings.group_size]
    )


def with_sizes(widths: Collection[int], group_sizes: Collection[int]) -> Format:
    if others := set(widths) - {_BITS}:
        raise unsupported("AWQ and bits =", min(others), [_BITS])
    decode = partial(_decode, tiles=[group_tile("AWQ", size) for size in group_sizes])
    return Format(
        codes=("qweight",), companions=("qzeros", "scales"), ending="weight", decode=decode
    )


def _decode(stored: StoredWeight, tiles: list[Tile]) -> Quantized:
    words = stored.take("qweight", [torch.int32], ndims=[2])
    shape = (8 * words.shape[1], len(words))
    scales = stored.take_scales("scales", ndims=[2])
    scale = stored.find_tile("scales", scales.T, shape, tiles).spread(scales.T, shape)
    zeros = as_bytes(stored.take_shaped("qzeros", [torch.int32], (len(scales), words.shape[1])))
    codes = Deferred((shape[0], shape[1] // 2), partial(_read_codes, words))
    return integer_weight("AWQ", Codes(codes, _BITS), scale, _by_output(zeros & 0x0F, zeros >> 4))


def _read_codes(words: Tensor, outputs: slice, pairs: slice) -> Tensor:
    """Two neighbouring inputs make one byte for each output, so no code is ever unpacked."""
    first, skipped = divmod(outputs.start, 8)
    data = as_bytes(words[2 * pairs.start : 2 * pairs.stop, first : -(-outputs.stop // 8)])
    even, odd = data[0::2], data[1::2]
    codes = _by_output(even & 0x0F | odd << 4, even >> 4 | odd & 0xF0)
    return codes[skipped : outputs.stop - 8 * first]


def _by_output(low: Tensor, high: Tensor) -> Tensor:
    """Turns what the low and the high nibbles gave, each [n, byte], into [output, n]."""
    count = low.shape[1]
    rows = (torch.arange(0, count, 4)[:, None] + _BYTE + _IS_HIGH * count).flatten()
    return torch.cat([low, high], dim=1).T.contiguous().index_select(0, rows)
