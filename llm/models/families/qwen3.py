"""Qwen3 and Qwen3-VL, dense and with experts."""

from dataclasses import replace

from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family, wrapper
from llm.ops.moe import RouterSpec

# Multimodal RoPE turns by time, row and column. In a text all three are the position.
wrapper("qwen3_vl", "qwen3_vl_moe", towers=("visual",))


@family("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")
def qwen3(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    attentions = windowed_attentions(build, head_norms=("q_norm", "k_norm"))
    return build.decoder(
        [
            build.layer(name, attention, feed_forward(build, f"{name}.mlp", index))
            for index, (name, attention) in enumerate(attentions.items())
        ]
    )


def feed_forward(build: Builder, name: str, index: int) -> Mlp | Moe:
    """Later generations add a shared expert, and drop the options that they never vary."""
    config, shared = build.config, None
    config.ignore("intermediate_size")  # Only the dense layers read it, if there are any.
    count, step = getattr(config, "num_experts", 0), getattr(config, "decoder_sparse_step", 1)
    if not count or index in getattr(config, "mlp_only_layers", ()) or (index + 1) % step:
        return build.mlp(name)
    if width := getattr(config, "shared_expert_intermediate_size", 0):
        gate = build.router(f"{name}.shared_expert_gate", 1)
        shared = replace(build.mlp(f"{name}.shared_expert", width), output_gate=gate)
    active, is_normalized = config.num_experts_per_tok, getattr(config, "norm_topk_prob", True)
    return Moe(
        router=build.router(f"{name}.gate", count),
        routing=RouterSpec(experts=count, active=active, is_normalized=is_normalized),
        experts=build.experts(f"{name}.experts", count, active, config.moe_intermediate_size),
        shared=shared,
    )
