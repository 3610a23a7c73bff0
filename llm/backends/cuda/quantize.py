"""Turns dense weights into blocks: rounded for `--quantization`, or as they are."""

import torch
from torch import Tensor

from llm.backends.cuda.panels import RUN
from llm.weights.quantized import BlockFormat, Field, Kind, back_to_back

# A block's largest weight is tried at each of these distances past the lowest code.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0)
_KINDS: dict[torch.dtype, Kind] = {torch.bfloat16: "bfloat16", torch.float32: "float32"}


def dense_format(bits: int, dtype: torch.dtype) -> BlockFormat:
    """Integers with a float16 scale for each 32, or for 16 `bits` just `dtype` itself."""
    if bits == 16:
        codes = Field((back_to_back(0, RUN, 8 * dtype.itemsize),), _KINDS[dtype])
        return BlockFormat(name=codes.kind, block_bytes=RUN * dtype.itemsize, codes=codes)
    code_bytes = RUN * bits // 8
    return BlockFormat(
        name=f"int{bits}",
        block_bytes=code_bytes + 2,
        codes=Field((back_to_back(0, RUN, bits),), zero=1 << bits - 1),
        scales=(Field((back_to_back(code_bytes, 1, 16),), "float16"),),
    )


def to_blocks(weights: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """[..., input] to [..., block, byte] of `dense_format`, on the weights' device."""
    blocks = torch.unflatten(weights, -1, (-1, RUN))
    if bits == 16:
        return blocks.to(dtype).contiguous().view(torch.uint8)
    blocks, zero = blocks.float(), 1 << bits - 1
    # The codes reach one further below zero than above it, so the scale takes the largest's sign.
    largest = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    candidates = torch.cat([largest / -(zero + each) for each in _OVERSHOOTS], dim=-1).half()
    errors = [
        (_codes(blocks, scales, zero) * scales - blocks).square().sum(-1)
        for scales in torch.split(candidates, 1, dim=-1)
    ]
    scales = candidates.gather(-1, torch.stack(errors, dim=-1).argmin(-1, keepdim=True))
    codes = (_codes(blocks, scales, zero) + zero).to(torch.uint8)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return torch.cat([codes, scales.view(torch.uint8)], dim=-1)


def _codes(blocks: Tensor, scales: Tensor, zero: int) -> Tensor:
    return (blocks / scales).nan_to_num_().round_().clamp_(-zero, zero - 1)
