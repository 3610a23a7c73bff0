"""OLMo 3: a norm after each block instead of before it, and query and key norms over all heads."""

from dataclasses import replace

from llm.layers.block import Layer, Residual
from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family


@family("olmo3")
def olmo3(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    query_width = config.num_attention_heads * build.head_dim
    key_width = config.num_key_value_heads * build.head_dim
    layers: list[Layer] = []
    for name, attention in windowed_attentions(build).items():
        normed = replace(
            attention,
            query_norm=build.norm(f"{name}.self_attn.q_norm", query_width),
            key_norm=build.norm(f"{name}.self_attn.k_norm", key_width),
        )
        mlp = build.mlp(f"{name}.mlp")
        layers.append(
            (
                Residual(block=normed, output_norm=build.norm(f"{name}.post_attention_layernorm")),
                Residual(block=mlp, output_norm=build.norm(f"{name}.post_feedforward_layernorm")),
            )
        )
    return build.decoder(layers)
