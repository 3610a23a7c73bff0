"""Idefics3, SmolVLM and granite-docling: SigLIP on square tiles, and on the whole image."""

from functools import partial
from typing import Any

import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from llm.layers.encoder import ApplyNorm
from llm.layers.tower import Merge, Project, Tower
from llm.media import ImageFormat, Tiling
from llm.models.tower_builder import KEEP_BYTES, TowerBuilder
from llm.models.vision import Vision, tower
from llm.weights.specs import linear_matrix

_AROUND = "<fake_token_around_image>"


@tower("idefics3", "smolvlm")
def idefics3(build: TowerBuilder) -> Vision:
    config, merged = build.config, build.whole.scale_factor
    processor = build.processor(Idefics3ImageProcessorPil)
    side = processor.max_image_size["longest_edge"]
    projection = linear_matrix(
        "connector.modality_projection.proj", build.text.hidden_size, build.hidden * merged**2
    )
    blocks = Tower(
        patching=build.patching(processor, merged),
        patch_embedding=build.patch_embedding("vision_model.embeddings.patch_embedding"),
        positions=build.square_positions("vision_model.embeddings.position_embedding", side),
        layers=build.siglip_layers("vision_model"),
        projector=(
            ApplyNorm(build.layer_norm("vision_model.post_layernorm", config.layer_norm_eps)),
            Merge(merged**2),
            Project(projection),
        ),
    )
    token = build.token(build.whole.image_token_id)
    tile_text = token * (side // config.patch_size // merged) ** 2
    image_format = ImageFormat(
        placeholder=token,
        token=token,
        token_id=build.whole.image_token_id,
        tile=partial(_tile, processor, tile_text),
    )
    return Vision(blocks, image_format, modules=("vision_model.", "connector."))


def _tile(processor: Any, tile_text: str, picture: Any, is_low_detail: bool) -> Tiling:
    whole_only = {"do_resize": False, "do_image_splitting": False} if is_low_detail else {}
    cut = processor([[picture]], do_pad=False, return_row_col_info=True, **KEEP_BYTES | whole_only)
    [[rows]], [[columns]] = cut["rows"], cut["cols"]
    lines = [
        "".join(f"{_AROUND}<row_{row + 1}_col_{each + 1}>{tile_text}" for each in range(columns))
        for row in range(rows)
    ]
    grid = "\n".join([*lines, "", ""]) if lines else ""
    tiles = [np.ascontiguousarray(tile) for tile in cut["pixel_values"][0]]
    return Tiling(tiles, f"{grid}{_AROUND}<global-img>{tile_text}{_AROUND}")
