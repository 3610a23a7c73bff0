"""Gemma 2 and Gemma 3."""

from dataclasses import replace

from llm.errors import UnsupportedError
from llm.layers.block import Block, Layer, Residual
from llm.layers.decoder import Decoder
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family, wrapper

wrapper("gemma3", towers=("vision_tower", "multi_modal_projector"))


@family("gemma2", "gemma3_text")
def gemma3(config: Options) -> Decoder:
    if config.use_bidirectional_attention:
        raise UnsupportedError("bidirectional attention")
    build, layers = Builder.for_llama_like(config, norm_offset=1), []
    # Gemma 3 normalizes its queries and keys where Gemma 2 caps its scores.
    is_gemma_2, scale = config.model_type == "gemma2", config.query_pre_attn_scalar**-0.5
    head_norms = None if is_gemma_2 else ("q_norm", "k_norm")
    soft_cap = config.attn_logit_softcapping if is_gemma_2 else None
    for name, attention in windowed_attentions(build, head_norms).items():
        spec = replace(attention.spec, scale=scale, soft_cap=soft_cap, sees_whole_images=True)
        mlp = build.mlp(f"{name}.mlp")
        layers.append(sandwich_layer(build, name, replace(attention, spec=spec), mlp))
    return build.decoder(
        layers, embedding_scale=build.hidden**0.5, logit_soft_cap=config.final_logit_softcapping
    )


def sandwich_layer(build: Builder, name: str, attention: Block, feed_forward: Block) -> Layer:
    """Gemma's layer: a norm before and after each of two blocks."""
    return (
        Residual(
            norm=build.norm(f"{name}.input_layernorm"),
            block=attention,
            output_norm=build.norm(f"{name}.post_attention_layernorm"),
        ),
        Residual(
            norm=build.norm(f"{name}.pre_feedforward_layernorm"),
            block=feed_forward,
            output_norm=build.norm(f"{name}.post_feedforward_layernorm"),
        ),
    )
