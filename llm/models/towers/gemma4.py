"""Gemma 4: one tile of the image's own shape, scaled to a budget of tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from llm.errors import UnsupportedError
from llm.layers.block import Layer, Residual
from llm.layers.clipped import ClippedAttention, ClippedLinear, ClippedMlp, Limits
from llm.layers.encoder import ApplyNorm
from llm.layers.tower import Merge, Patches, PositionTable, Project, Standardize, Tower
from llm.media import COLUMN, ROW, ImageFormat, Positions, Tiling
from llm.models.tower_builder import CHANNELS, TowerBuilder, axial_rope, viewed
from llm.models.vision import Vision, tower
from llm.ops.encoder_attention import EncoderAttentionSpec
from llm.ops.norm import Norm
from llm.ops.rope import Rope
from llm.step import Floats
from llm.weights.specs import Matrix, Vector, joined, linear_matrix, linear_part

_LOW_DETAIL_TOKENS = 70


@tower("gemma4")
def gemma4(build: TowerBuilder) -> Vision:
    config, whole = build.config, build.whole
    processor = build.processor(Gemma4ImageProcessorPil)
    merged, places = config.pooling_kernel_size, config.position_embedding_size
    patching = build.patching(processor, merged)
    table = Vector(
        name="vision_tower.patch_embedder.position_embedding_table", shape=(2, places, build.hidden)
    )
    frequencies = build.rope_frequencies(config.head_dim // 4)
    rope = axial_rope(frequencies, frequencies, axes=(COLUMN, ROW))
    blocks = Tower(
        patching=replace(  # The model itself maps its inputs from [0, 1] to [-1, 1].
            patching,
            scales=tuple(2 * scale for scale in patching.scales),
            offsets=tuple(2 * offset - 1 for offset in patching.offsets),
        ),
        patch_embedding=_patch_embedding(build),
        positions=PositionTable(table, partial(_column_and_row_taps, places)),
        layers=tuple(_layer(build, index, rope) for index in range(config.num_hidden_layers)),
        projector=_projector(build),
    )
    ids = (whole.boi_token_id, whole.image_token_id, whole.eoi_token_id)
    start, token, end = map(build.token, ids)

    def tile(picture: Any, is_low_detail: bool) -> Tiling:
        budget = _LOW_DETAIL_TOKENS if is_low_detail else processor.max_soft_tokens
        pixels = processor.aspect_ratio_preserving_resize(
            np.asarray(picture).transpose(2, 0, 1),
            patch_size=patching.size,
            max_patches=budget * merged**2,
            pooling_kernel_size=merged,
            resample=processor.resample,
        )
        count = pixels[0].size // (patching.size * merged) ** 2
        return Tiling([pixels], start + token * count + end)

    is_bidirectional = whole.text_config.use_bidirectional_attention == "vision"
    image_format = ImageFormat(
        placeholder=token,
        token=token,
        token_id=whole.image_token_id,
        tile=tile,
        bidirectional_tokens=processor.max_soft_tokens if is_bidirectional else 0,
        filler_id=whole.text_config.pad_token_id,
    )
    return Vision(blocks, image_format, modules=("vision_tower.", "embed_vision."))


def _patch_embedding(build: TowerBuilder) -> Matrix:
    """Its stored inputs go pixel by pixel, and ours channel by channel."""
    inputs = CHANNELS * build.config.patch_size**2
    part = replace(
        linear_part("vision_tower.patch_embedder.input_proj", build.hidden, inputs),
        view=lambda weight: weight.view(build.hidden, -1, CHANNELS).mT.flatten(1),
    )
    return viewed(part, build.hidden, inputs)


def _column_and_row_taps(places: int, patches: Patches) -> tuple[Positions, Floats]:
    indices = patches.coordinates[:, ::-1] + np.array([0, places], np.int32)
    return indices, np.ones(indices.shape, np.float32)


def _layer(build: TowerBuilder, index: int, rope: Rope) -> Layer:
    config, hidden, name = build.config, build.hidden, f"vision_tower.encoder.layers.{index}"
    width = config.intermediate_size
    mlp = ClippedMlp(
        gates=_clipped(build, f"{name}.mlp.gate_proj", width, hidden),
        up=_clipped(build, f"{name}.mlp.up_proj", width, hidden),
        down=_clipped(build, f"{name}.mlp.down_proj", hidden, width),
        activation=build.activation(config.hidden_activation),
    )

    def norm(kind: str) -> Norm:
        return build.rms_norm(f"{name}.{kind}_layernorm", config.rms_norm_eps)

    attention = _attention(build, f"{name}.self_attn", rope)
    return (
        Residual(norm=norm("input"), block=attention, output_norm=norm("post_attention")),
        Residual(norm=norm("pre_feedforward"), block=mlp, output_norm=norm("post_feedforward")),
    )


def _attention(build: TowerBuilder, name: str, rope: Rope) -> ClippedAttention:
    config = build.config
    heads, dim, epsilon = config.num_attention_heads, config.head_dim, config.rms_norm_eps
    if config.num_key_value_heads != heads:
        raise UnsupportedError("a tower with grouped-query attention")
    # Each axis has its own half of a stored head. Ours has all first halves of pairs first.
    order = torch.arange(dim).view(2, 2, -1).transpose(0, 1).flatten()
    rows = (torch.arange(heads)[:, None] * dim + order).flatten()

    def rotated(kind: str) -> tuple[ClippedLinear, Norm]:
        weight = Vector(
            name=f"{name}.{kind}_norm.weight",
            shape=(dim,),
            transform=lambda w: w[order].repeat(heads),
        )
        matrix = _clipped(build, f"{name}.{kind}_proj", heads * dim, build.hidden, rows)
        return matrix, Norm(weight, epsilon, group=dim)

    values = _clipped(build, f"{name}.v_proj", heads * dim, build.hidden)
    value_norm = Norm(Vector(name=None, shape=(heads * dim,)), epsilon, group=dim)
    return ClippedAttention(
        spec=EncoderAttentionSpec(heads=heads, head_dim=dim, scale=1.0, rope=rope),
        inputs=(rotated("q"), rotated("k"), (values, value_norm)),
        output=_clipped(build, f"{name}.o_proj", build.hidden, heads * dim),
    )


def _clipped(
    build: TowerBuilder, name: str, outputs: int, inputs: int, rows: Tensor | None = None
) -> ClippedLinear:
    def limits(side: str) -> Limits:
        lowest, highest = (Vector(name=f"{name}.{side}_{x}", shape=()) for x in ("min", "max"))
        return lowest, highest

    matrix = joined(linear_part(f"{name}.linear", outputs, inputs, rows))
    if not build.config.use_clipped_linears:
        return ClippedLinear(matrix)
    return ClippedLinear(matrix, limits("input"), limits("output"))


def _projector(build: TowerBuilder) -> Layer:
    """The pooled rows are multiplied by the root of their width. What follows takes that in."""
    config, hidden = build.config, build.hidden
    shape, root = (hidden,), hidden**0.5
    merge = Merge(config.pooling_kernel_size**2, averages=True)
    ones = Vector(name=None, shape=shape)
    matrix = linear_matrix("embed_vision.embedding_projection", build.text.hidden_size, hidden)
    if not config.standardize:
        return merge, ApplyNorm(Norm(ones, config.rms_norm_eps / hidden)), Project(matrix)
    standardize = Standardize(
        means=Vector(name="vision_tower.std_bias", shape=shape, transform=lambda w: w / root),
        scales=Vector(name="vision_tower.std_scale", shape=shape, transform=lambda w: w * root),
    )
    return merge, standardize, ApplyNorm(Norm(ones, config.rms_norm_eps)), Project(matrix)
