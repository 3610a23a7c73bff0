"""Decodes quantized panels, and rounds activations as the kernels do, without the kernels' code.

Both results keep the columns that pad the last group, since rounding leaves noise there too.
"""

import numpy as np
import torch

GROUP = 64
LEVELS = np.array([-127, -101, -80, -62, -47, -33, -20, -7, 6, 19, 32, 46, 61, 78, 98, 122])


def dequantized_weights(kernels, matrix, index=0, outputs=None):
    """One matrix of a stack. `outputs` keeps only that many of its first rows, or gates and ups."""
    packed, layout = kernels.load(matrix).data, kernels.library.layout
    scales, sections = packed._input_scales[index], 2 if matrix.is_gated else 1
    outputs, panel, groups = outputs or packed.outputs, layout.panel, len(scales) // GROUP
    stored = packed._panels[index].reshape(-1, groups, panel * (2 + GROUP * packed.bits // 8))
    stored = stored[: -(-outputs * sections // panel)]
    count = len(stored)

    # The scales of a panel's two halves are interleaved.
    pairs = stored[..., : 2 * panel].copy().view(np.uint16).reshape(count, groups, -1, 2)
    group_scales = (pairs.swapaxes(2, 3).astype(np.uint32) << 16).view(np.float32)
    quads = stored[..., 2 * panel :].reshape(count, groups, -1, panel, 4)
    is_widened = layout.quantized_group_bytes > 2 * GROUP
    if is_widened:
        quads = quads[..., [0, 2, 1, 3]]
    if packed.bits == 4:
        codes = LEVELS[np.stack([quads & 15, quads >> 4], axis=3)]
    elif is_widened or kernels.library.name.startswith(("neon", "amx")):
        codes = quads.astype(np.int8)
    else:
        codes = quads.astype(int) - 128  # VNNI's weights are unsigned.
    codes = codes.reshape(count, groups, -1, panel, 4).swapaxes(2, 3)
    rotated = codes.reshape(count, groups, panel, GROUP) * group_scales.reshape(count, -1, panel, 1)

    rows = _hadamard(rotated).swapaxes(1, 2).reshape(count, sections, -1, len(scales)) * scales
    rows = rows.swapaxes(0, 1).reshape(sections, -1, len(scales))[:, :outputs]
    return torch.tensor(rows, dtype=torch.float32).flatten(0, 1)


def dequantized_inputs(kernels, matrix, x, index=0):
    """What is left of `x` once it is rounded to 8 bits for one matrix of a stack."""
    scales = kernels.load(matrix).data._input_scales[index]
    padded = np.pad(x.numpy(), ((0, 0), (0, len(scales) - x.shape[1])))
    rotated = _hadamard((padded * scales).reshape(len(x), -1, GROUP))
    largest = np.abs(rotated).max(axis=-1, keepdims=True).clip(1e-30)
    rounded = np.rint(rotated * (127 / largest)).astype(float) * largest / 127
    restored = _hadamard(rounded).reshape(len(x), -1) / GROUP / scales
    return torch.tensor(restored, dtype=torch.float32)


def _hadamard(groups):
    """Adds in the kernels' order, so that a value near a tie is rounded the same way."""
    for distance in (1, 2, 4, 8, 16, 32):
        first, second = np.moveaxis(groups.reshape(-1, 2, distance), 1, 0)
        groups = np.stack([first + second, first - second], axis=1).reshape(groups.shape)
    return groups
