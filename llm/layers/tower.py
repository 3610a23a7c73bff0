"""A vision tower: a model without state that turns a tile's patches into the decoder's inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llm.layers.block import Block, Layer, declared
from llm.layers.decoder import Decoder
from llm.layers.network import Network, run_layer
from llm.media import Embeddings, MediaInputs, Positions, Tile
from llm.ops.images import blend_rows, from_host, merge_rows, standardize, to_host
from llm.ops.linear import linear
from llm.ops.rope import Rope, rotation
from llm.ops.table import ForwardContext
from llm.step import Floats
from llm.weights.specs import Matrix, Vector


class Patches(NamedTuple):
    """A tile's patches. Those that will be merged into one token follow each other."""

    values: Floats  # [patch, channel * row * column]
    coordinates: Positions  # Each patch's row and column in the grid.
    grid: tuple[int, int]

    @property
    def media_inputs(self) -> MediaInputs:
        """RoPE turns a patch by its row and column. Its time is zero."""
        return MediaInputs(rope_positions=np.pad(self.coordinates, ((0, 0), (1, 0))))


@dataclass(frozen=True, kw_only=True)
class Patching:
    size: int  # A patch's side, in pixels.
    merged: int  # A token's side, in patches.
    # For each channel, what turns a byte into the model's input.
    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    def cut(self, tile: Tile) -> Patches:
        size, merged, channels = self.size, self.merged, len(tile)
        rows, columns = (side // size for side in tile.shape[1:])
        blocks = (rows // merged, merged, columns // merged, merged)
        pixels = tile[:, : rows * size, : columns * size]
        pixels = pixels.reshape(channels, *blocks[:2], size, *blocks[2:], size)
        pixels = pixels.transpose(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, channels, -1)
        values = pixels * np.array(self.scales, np.float32)[:, None]
        values += np.array(self.offsets, np.float32)[:, None]
        coordinates = np.indices((rows, columns), np.int32).reshape(2, *blocks)
        return Patches(
            values=values.reshape(rows * columns, -1),
            coordinates=coordinates.transpose(1, 3, 2, 4, 0).reshape(-1, 2).copy(),
            grid=(rows, columns),
        )


@dataclass(frozen=True)
class PositionTable:
    """Learned embeddings of the patches' positions."""

    table: Vector
    taps: Callable[[Patches], tuple[Positions, Floats]]  # The rows to blend, and their weights.


@dataclass(frozen=True)
class Standardize:
    means: Vector
    scales: Vector

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return standardize(context, hidden, self.means, self.scales)


@dataclass(frozen=True)
class Merge:
    """Turns the rows of patches into rows of tokens."""

    count: int
    averages: bool = False

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return merge_rows(context, hidden, self.count, self.averages)


@dataclass(frozen=True)
class Project:
    """Applies a matrix or a block, without a residual connection."""

    by: Matrix | Block

    def update(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        if isinstance(self.by, Matrix):
            return linear(context, hidden, self.by)
        return self.by.forward(context, hidden)


@dataclass(frozen=True, kw_only=True)
class Tower:
    patching: Patching
    patch_embedding: Matrix
    positions: PositionTable | None = None
    layers: tuple[Layer, ...]
    projector: Layer  # No projector overwrites its input.
    # Qwen3-VL's DeepStack: projectors of earlier layers' outputs, by the layer. The decoder adds
    # their results after its own first layers.
    early_projectors: tuple[tuple[int, Layer], ...] = ()

    def feeding(self, decoder: Network) -> Decoder:
        """The same decoder, with the steps that take this tower's embeddings."""
        assert isinstance(decoder, Decoder)
        return replace(decoder, image_parts=1 + len(self.early_projectors))

    def forward(self, context: ForwardContext, patches: Patches) -> Embeddings:
        """Returns each token's projections side by side, the last layer's first."""
        context.rotations = {rope: rotation(context, rope) for rope in declared(Rope, self.layers)}
        placed = None
        if self.positions:
            placed = blend_rows(context, self.positions.table, *self.positions.taps(patches))
        hidden = linear(context, from_host(context, patches.values), self.patch_embedding, placed)
        early_projectors, early = dict(self.early_projectors), []
        for index, layer in enumerate(self.layers):
            hidden = run_layer(context, layer, hidden)
            if index in early_projectors:
                early.append(to_host(context, run_layer(context, early_projectors[index], hidden)))
        return np.hstack([to_host(context, run_layer(context, self.projector, hidden)), *early])
