"""Decodes quantized panels, and rounds activations as the kernels do, without the kernels' code.

Both results keep the columns that pad the last group, since rounding leaves noise there too.
"""

import numpy as np
import torch

SEGMENT = 64
LEVELS = np.array([-127, -101, -80, -62, -47, -33, -20, -7, 6, 19, 32, 46, 61, 78, 98, 122])
# These hold 8-bit weights as they are, and the others 128 higher.
_SIGNED_BUILDS = ("amx", "neon", "portable")
# These add two products in 16 bits, so the sums of neighbours bound the scale too.
_SATURATING_BUILDS = ("avx2", "avx512", "avx512_bf16_emulated")


def dequantized_weights(kernels, matrix, index=0, outputs=None):
    """One matrix of a stack. `outputs` keeps only that many of its first rows, or gates and ups."""
    packed, panel = kernels.load(matrix).data, kernels.library.layout.panel
    scales, sections = packed._input_scales[index], 2 if matrix.is_gated else 1
    outputs, depths = outputs or packed.outputs, _group_depths(kernels, packed)
    ends = np.cumsum([panel * (2 + depth * packed.bits // 8) for depth in depths])
    stored = packed._panels[index].reshape(-1, ends[-1])[: -(-outputs * sections // panel)]
    groups = [_decode(kernels, packed.bits, each) for each in np.split(stored, ends[:-1], axis=1)]
    rows = np.concatenate(groups, axis=-1).reshape(len(stored), sections, -1, len(scales)) * scales
    rows = rows.swapaxes(0, 1).reshape(sections, -1, len(scales))[:, :outputs]
    return torch.tensor(rows, dtype=torch.float32).flatten(0, 1)


def dequantized_inputs(kernels, matrix, x, index=0):
    """What is left of `x` once it is rounded to 8 bits for one matrix of a stack."""
    packed = kernels.load(matrix).data
    scales, groups = packed._input_scales[index], []
    padded = np.pad(x.numpy(), ((0, 0), (0, len(scales) - x.shape[1]))) * scales
    for group in np.split(padded, np.cumsum(_group_depths(kernels, packed))[:-1], axis=1):
        rotated = _rotate(group)
        largest = np.abs(rotated).max(axis=-1, keepdims=True).clip(1e-30)
        if kernels.library.name in _SATURATING_BUILDS:
            pairs = np.abs(rotated[:, ::2] + rotated[:, 1::2])
            largest = np.maximum(largest, pairs.max(axis=-1, keepdims=True))
        groups.append(_rotate(np.rint(rotated * (127 / largest)).astype(float) * largest / 127))
    return torch.tensor(np.concatenate(groups, axis=1) / SEGMENT / scales, dtype=torch.float32)


def _group_depths(kernels, packed):
    nibble_group = 128 if kernels.library.name.startswith("amx") else 64
    widest, depth = 256 if packed.bits == 8 else nibble_group, packed._input_scales.shape[1]
    return [min(widest, depth - first) for first in range(0, depth, widest)]


def _decode(kernels, bits, stored):
    """One group of each panel, as [panel][output][depth]."""
    count, panel = len(stored), kernels.library.layout.panel
    # The scales of a panel's two halves are interleaved.
    pairs = stored[:, : 2 * panel].copy().view(np.uint16).reshape(count, -1, 2)
    scales = (pairs.swapaxes(1, 2).astype(np.uint32) << 16).view(np.float32)
    quads = stored[:, 2 * panel :].reshape(count, -1, panel, 4)
    if bits == 4:
        codes = LEVELS[np.stack([quads & 15, quads >> 4], axis=2)]
    elif kernels.library.name.startswith(_SIGNED_BUILDS):
        codes = quads.astype(np.int8)
    else:
        codes = quads.astype(int) - 128
    codes = codes.reshape(count, -1, panel, 4).swapaxes(1, 2).reshape(count, panel, -1)
    return _rotate(codes * scales.reshape(count, panel, 1))


def _rotate(groups):
    """Adds in the kernels' order, so that a value near a tie is rounded the same way."""
    shape = groups.shape
    for distance in (1, 2, 4, 8, 16, 32):
        first, second = np.moveaxis(groups.reshape(-1, 2, distance), 1, 0)
        groups = np.stack([first + second, first - second], axis=1).reshape(shape)
    segments = np.split(groups, shape[-1] // SEGMENT, axis=-1)
    if len(segments) == 2:
        first, second = (each * 0.5**0.5 for each in segments)
        segments = [first + second, first - second]
    elif len(segments) > 2:
        mirrored = sum(segments) * (2 / len(segments))
        segments = [each - mirrored for each in segments]
    return np.concatenate(segments, axis=-1)
