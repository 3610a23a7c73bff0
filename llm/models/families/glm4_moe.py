"""GLM 4.5 to 4.7, which have DeepSeek V3's experts, and GLM Flash, which has its attention too."""

from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.families.deepseek import feed_forward, latent_attention, mtp_layers
from llm.models.options import Options
from llm.models.registry import family


@family("glm4_moe")
def glm4_moe(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    head_norms = ("q_norm", "k_norm") if config.use_qk_norm else None
    layers = [
        build.layer(
            name,
            build.attention(f"{name}.self_attn", rope=build.rope(), head_norms=head_norms),
            feed_forward(build, f"{name}.mlp", is_dense=index < config.first_k_dense_replace),
        )
        for index, name in enumerate(build.layer_names)
    ]
    return build.decoder(layers, skipped=mtp_layers(config))


@family("glm4_moe_lite")
def glm4_flash(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    layers = [
        build.layer(
            name,
            latent_attention(build, f"{name}.self_attn"),
            feed_forward(build, f"{name}.mlp", is_dense=kind != "sparse"),
        )
        for name, kind in zip(build.layer_names, config.mlp_layer_types, strict=True)
    ]
    return build.decoder(layers, skipped=mtp_layers(config))
