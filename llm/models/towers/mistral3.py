"""Mistral 3: Pixtral on one tile at the image's own shape, with a token that ends each row."""

from dataclasses import replace
from typing import Any

from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from llm.errors import UnsupportedError
from llm.layers.block import Layer, Residual
from llm.layers.encoder import ApplyNorm
from llm.layers.mlp import Mlp
from llm.layers.tower import Merge, Project, Tower
from llm.media import ImageFormat, Tiling
from llm.models.tower_builder import KEEP_BYTES, TowerBuilder, axial_rope, viewed
from llm.models.vision import Vision, tower
from llm.weights.specs import joined, linear_matrix, linear_part

_EPSILON = 1e-5


@tower("mistral3")
def mistral3(build: TowerBuilder) -> Vision:
    config, whole = build.config, build.whole
    if config.model_type != "pixtral" or whole.vision_feature_layer != -1:
        raise UnsupportedError("a tower other than the whole of Pixtral")
    config.ignore("image_size", "head_dim")
    processor = build.processor(PixtralImageProcessorPil)
    first, *others = _layers(build)
    blocks = Tower(
        patching=build.patching(processor, whole.spatial_merge_size),
        patch_embedding=build.patch_embedding("vision_tower.patch_conv"),
        layers=((ApplyNorm(build.rms_norm("vision_tower.ln_pre", _EPSILON)), *first), *others),
        projector=_projector(build, "multi_modal_projector"),
    )
    token = build.token(whole.image_token_index)
    token_side = config.patch_size * whole.spatial_merge_size

    def tile(picture: Any, is_low_detail: bool) -> Tiling:
        [pixels] = processor([picture], patch_size=token_side, **KEEP_BYTES)["pixel_values"]
        rows, columns = (side // token_side for side in pixels.shape[1:])
        return Tiling([pixels], "[IMG_BREAK]".join([token * columns] * rows) + "[IMG_END]")

    image_format = ImageFormat(
        placeholder=token, token=token, token_id=whole.image_token_index, tile=tile
    )
    return Vision(blocks, image_format, modules=("vision_tower.", "multi_modal_projector."))


def _layers(build: TowerBuilder) -> list[Layer]:
    config, hidden = build.config, build.hidden
    layers: list[Layer] = []
    heads, width = config.num_attention_heads, config.intermediate_size
    frequencies = build.rope_frequencies(hidden // heads // 2)
    rope = axial_rope(frequencies[0::2], frequencies[1::2])
    for index in range(config.num_hidden_layers):
        name = f"vision_tower.transformer.layers.{index}"
        inputs = [f"{name}.attention.{each}_proj" for each in "qkv"]
        attention = build.attention(inputs, f"{name}.attention.o_proj", rope=rope)
        ups = (linear_part(f"{name}.feed_forward.{x}_proj", width, hidden) for x in ("gate", "up"))
        mlp = Mlp(
            up=joined(*ups, is_gated=True),
            down=linear_matrix(f"{name}.feed_forward.down_proj", hidden, width),
            activation=build.activation(config.hidden_act),
        )
        first, second = (build.rms_norm(f"{name}.{x}_norm", _EPSILON) for x in ("attention", "ffn"))
        layers.append((Residual(norm=first, block=attention), Residual(norm=second, block=mlp)))
    return layers


def _projector(build: TowerBuilder, name: str) -> Layer:
    hidden, width, count = build.hidden, build.text.hidden_size, build.whole.spatial_merge_size**2
    # Its stored inputs go channel by channel, and ours patch by patch.
    merging = replace(
        linear_part(f"{name}.patch_merger.merging_layer", hidden, count * hidden),
        view=lambda weight: weight.view(hidden, hidden, count).mT.flatten(1),
    )
    mlp = Mlp(
        up=linear_matrix(f"{name}.linear_1", width, hidden),
        down=linear_matrix(f"{name}.linear_2", width, width),
        activation=build.activation(build.whole.projector_hidden_act),
    )
    return (
        ApplyNorm(build.rms_norm(f"{name}.norm", build.text.rms_norm_eps)),
        Merge(count),
        Project(viewed(merging, hidden, count * hidden)),
        Project(mlp),
    )
