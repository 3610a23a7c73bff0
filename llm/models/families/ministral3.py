"""Ministral 3 and Devstral 2: Mistral, with queries that grow beyond the trained context."""

from dataclasses import replace

from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family, wrapper
from llm.ops.attention import QueryScaling

wrapper("mistral3", towers=("vision_tower", "multi_modal_projector"))


@family("ministral3")
def ministral3(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config), []
    rope, scaling = config.rope_parameters, None
    if strength := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(strength=strength, period=rope["original_max_position_embeddings"])
    for name, attention in windowed_attentions(build).items():
        spec = replace(attention.spec, query_scaling=scaling)
        layers.append(build.layer(name, replace(attention, spec=spec), build.mlp(f"{name}.mlp")))
    return build.decoder(layers)
