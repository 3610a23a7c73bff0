"""Phi-3 and Phi-4, which store their projections fused."""

from dataclasses import replace

from llm.layers.decoder import Decoder
from llm.models.builder import Builder, either
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family
from llm.weights.specs import linear_matrix


@family("phi3")
def phi3(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config), []
    config.ignore("original_max_position_embeddings")  # transformers copies it into RoPE's.
    for name, attention in windowed_attentions(build).items():
        qkv = linear_matrix(f"{name}.self_attn.qkv_proj", attention.input.outputs, build.hidden)
        mlp = build.mlp(f"{name}.mlp", names=("gate_up_proj", "down_proj"))
        fused = replace(attention, input=either(qkv, attention.input))
        layers.append(build.layer(name, fused, mlp))
    return build.decoder(layers)
