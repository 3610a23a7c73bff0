"""All that changes between two passes, in one buffer that every graph reads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm.backends.cuda.kernels.attention import TILE_FIELDS, tiling_for
from llm.backends.device import Device
from llm.backends.tensors.layout import Indices, TokenLayout, padded, runs
from llm.models.spec import ModelSpec
from llm.step import BLOCK_TOKENS, Chunk, SlotTable

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


class PassInputs(NamedTuple):
    tokens: Tensor
    token_rows: Tensor
    positions: Tensor
    places: Tensor
    logit_rows: Tensor
    tiles: Tensor
    blocks: Tensor  # Each chunk's, one after another. Only those in use are copied.


class InputBuffer:
    def __init__(
        self, device: Device, spec: ModelSpec, rows: SlotTable, spare_block: int, most_tokens: int
    ) -> None:
        self._device = device
        self._spec = spec
        self._rows = rows
        self._spare_place = spare_block * BLOCK_TOKENS
        # No pass has more tiles than tokens.
        size = (len(PassInputs._fields) + TILE_FIELDS) * _aligned(most_tokens)
        self._buffer = device.zeros([size + rows.block_tables.size], torch.int32)

    def views(self, tokens: int) -> PassInputs:
        """For a pass padded to this many tokens."""
        views, start = [], 0
        for size in self._sizes(tokens):
            views.append(self._buffer[start : start + size])
            start += _aligned(size)
        return PassInputs(*views, self._buffer[start:])  # type: ignore[call-arg]

    def stage(self, chunks: list[Chunk], tokens: int) -> None:
        layout = TokenLayout(self._rows, chunks)
        blocks, block_counts = layout.blocks_up_to(layout.starts + layout.lengths)
        tile_tokens = tiling_for(tokens, self._spec).tokens
        tile_counts = -(-layout.lengths // tile_tokens)
        chunk = np.repeat(np.arange(len(chunks)), tile_counts)
        skipped = runs(0 * tile_counts, tile_counts) * tile_tokens
        tiles = [
            layout.firsts[chunk] + skipped,
            np.minimum(layout.lengths[chunk] - skipped, tile_tokens),
            layout.starts[chunk] + skipped,
            (np.cumsum(block_counts) - block_counts)[chunk],
        ]
        fields: list[tuple[Indices, int]] = [
            (layout.tokens, 0),
            (layout.token_rows, 0),
            (layout.positions, 0),
            (layout.places, self._spare_place),
            (layout.logit_rows, 0),
            (np.stack(tiles, axis=1).ravel(), 0),
        ]
        sized = zip(fields, self._sizes(tokens), strict=True)
        parts = [padded(values, _aligned(size), filler) for (values, filler), size in sized]
        packed = np.concatenate([*parts, blocks])
        self._device.stage(self._buffer[: len(packed)], packed)

    def _sizes(self, tokens: int) -> list[int]:
        # Each chunk starts a new tile.
        tiles = min(tokens, tokens // tiling_for(tokens, self._spec).tokens + self._rows.count)
        return [*[tokens] * 4, min(tokens, self._rows.max_logits), TILE_FIELDS * tiles]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
