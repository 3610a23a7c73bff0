"""Qwen3-VL and Qwen3.5: one tile at the image's own size, with RoPE by row and column."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from llm.layers.block import Layer
from llm.layers.encoder import ApplyNorm, PreNorm
from llm.layers.mlp import Mlp
from llm.layers.tower import Merge, Patches, PositionTable, Project, Tower
from llm.media import ImageFormat, Positions, Tiling
from llm.models.tower_builder import CHANNELS, TowerBuilder, axial_rope, viewed
from llm.models.vision import Vision, tower
from llm.ops.activation import Activation
from llm.step import Floats
from llm.weights.specs import Matrix, Vector, linear_matrix, linear_part

_EPSILON = 1e-6


@tower("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
def qwen3_vl(build: TowerBuilder) -> Vision:
    config, whole = build.config, build.whole
    processor = build.processor(Qwen2VLImageProcessorPil)
    count = config.num_position_embeddings
    table = Vector(name="visual.pos_embed.weight", shape=(count, build.hidden))
    is_stacked = whole.model_type.startswith("qwen3_vl")
    early_layers = sorted(config.deepstack_visual_indexes) if is_stacked else []
    blocks = Tower(
        patching=build.patching(processor, config.spatial_merge_size),
        patch_embedding=_patch_embedding(build),
        positions=PositionTable(table, partial(_bilinear_taps, math.isqrt(count))),
        layers=_layers(build),
        projector=_merger(build, "visual.merger", normalizes_merged=False),
        early_projectors=tuple(
            (layer, _merger(build, f"visual.deepstack_merger_list.{index}", normalizes_merged=True))
            for index, layer in enumerate(early_layers)
        ),
    )
    ids = (whole.vision_start_token_id, whole.image_token_id, whole.vision_end_token_id)
    start, token, end = map(build.token, ids)
    token_side = config.patch_size * config.spatial_merge_size

    def tile(picture: Any, is_low_detail: bool) -> Tiling:
        pixels = np.asarray(picture).transpose(2, 0, 1)
        pixels = processor.resize(pixels, processor.size, processor.resample, factor=token_side)
        rows, columns = (side // token_side for side in pixels.shape[1:])
        return Tiling([pixels], start + token * (rows * columns) + end, columns)

    image_format = ImageFormat(
        placeholder=start + token + end, token=token, token_id=whole.image_token_id, tile=tile
    )
    return Vision(blocks, image_format, modules=("visual.",))


def _patch_embedding(build: TowerBuilder) -> Matrix:
    """The convolution also spans frames. An image is the same in all, so their weights add up."""
    size, frames = build.config.patch_size, build.config.temporal_patch_size
    part = replace(
        linear_part("visual.patch_embed.proj", 0, 0),
        shape=(build.hidden, CHANNELS, frames, size, size),
        view=lambda weight: weight.float().sum(2).flatten(1),
    )
    return viewed(part, build.hidden, CHANNELS * size * size)


def _layers(build: TowerBuilder) -> tuple[Layer, ...]:
    layers: list[Layer] = []
    frequencies = build.rope_frequencies(build.hidden // build.config.num_heads // 4)
    rope = axial_rope(frequencies, frequencies)
    for index in range(build.config.depth):
        name = f"visual.blocks.{index}"
        attention = build.attention([f"{name}.attn.qkv"], f"{name}.attn.proj", rope=rope)
        mlp = build.mlp(f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2")
        first, second = (build.layer_norm(f"{name}.norm{each}", _EPSILON) for each in (1, 2))
        layers.append((PreNorm(first, attention), PreNorm(second, mlp)))
    return tuple(layers)


def _merger(build: TowerBuilder, name: str, normalizes_merged: bool) -> Layer:
    build.config.ignore("out_hidden_size")  # It must be the decoder's, as the shapes will show.
    count = build.config.spatial_merge_size**2
    width = count * build.hidden
    mlp = Mlp(
        up=linear_matrix(f"{name}.linear_fc1", width, width),
        down=linear_matrix(f"{name}.linear_fc2", build.text.hidden_size, width),
        activation=Activation("gelu"),
    )
    if normalizes_merged:
        norm = build.layer_norm(f"{name}.norm", _EPSILON, width)
        return Merge(count), ApplyNorm(norm), Project(mlp)
    return ApplyNorm(build.layer_norm(f"{name}.norm", _EPSILON)), Merge(count), Project(mlp)


def _bilinear_taps(side: int, patches: Patches) -> tuple[Positions, Floats]:
    """Stretches a square table over the grid, corner to corner."""
    places = patches.coordinates * (side - 1) / np.maximum(np.array(patches.grid) - 1, 1)
    before = places.astype(np.int32)
    # Each is [patch, axis, neighbour].
    neighbours = np.stack([before, np.minimum(before + 1, side - 1)], axis=-1)
    shares = np.stack([1 - (places - before), places - before], axis=-1)
    indices = neighbours[:, 0, :, None] * side + neighbours[:, 1, None, :]
    weights = shares[:, 0, :, None] * shares[:, 1, None, :]
    return indices.reshape(-1, 4), weights.reshape(-1, 4).astype(np.float32)
