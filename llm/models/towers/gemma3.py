"""Gemma 3: SigLIP on the whole image, squeezed into one square."""

import math
from typing import Any

from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from llm.layers.encoder import ApplyNorm
from llm.layers.tower import Merge, Project, Tower
from llm.media import ImageFormat, Tiling
from llm.models.tower_builder import KEEP_BYTES, TowerBuilder
from llm.models.vision import Vision, tower
from llm.ops.norm import Norm
from llm.weights.specs import Part, Vector, joined


@tower("gemma3")
def gemma3(build: TowerBuilder) -> Vision:
    config, whole = build.config, build.whole
    processor = build.processor(Gemma3ImageProcessorPil)
    side, token_count = config.image_size, whole.mm_tokens_per_image
    merged = side // config.patch_size // math.isqrt(token_count)
    norm_weight = Vector(
        name="multi_modal_projector.mm_soft_emb_norm.weight",
        shape=(build.hidden,),
        transform=lambda w: w + 1,
    )
    projection = Part(
        name="multi_modal_projector.mm_input_projection_weight",
        shape=(build.text.hidden_size, build.hidden),
        is_transposed=True,
    )
    blocks = Tower(
        patching=build.patching(processor, merged),
        patch_embedding=build.patch_embedding("vision_tower.embeddings.patch_embedding"),
        positions=build.square_positions("vision_tower.embeddings.position_embedding", side),
        layers=build.siglip_layers("vision_tower"),
        projector=(
            ApplyNorm(build.layer_norm("vision_tower.post_layernorm", config.layer_norm_eps)),
            Merge(merged**2, averages=True),
            ApplyNorm(Norm(norm_weight, config.layer_norm_eps)),
            Project(joined(projection)),
        ),
    )
    ids = (whole.boi_token_index, whole.image_token_index, whole.eoi_token_index)
    start, token, end = map(build.token, ids)

    def tile(picture: Any, is_low_detail: bool) -> Tiling:
        size = {"height": side, "width": side}
        cut = processor([picture], size=size, do_pan_and_scan=False, **KEEP_BYTES)
        return Tiling(list(cut["pixel_values"]), f"\n\n{start}{token * token_count}{end}\n\n")

    image_format = ImageFormat(
        placeholder=start,
        token=token,
        token_id=whole.image_token_index,
        tile=tile,
        bidirectional_tokens=token_count,
    )
    config.ignore("vision_use_head")  # SigLIP's pooling head is left unread.
    parts = ("embeddings", "encoder", "post_layernorm")
    modules = (*(f"vision_tower.{each}." for each in parts), "multi_modal_projector.")
    return Vision(blocks, image_format, modules)
