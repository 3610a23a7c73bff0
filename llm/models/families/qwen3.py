"""Qwen3, dense and with experts."""

from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family
from llm.ops.moe import RouterSpec


@family("qwen3", "qwen3_moe")
def qwen3(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    attentions = windowed_attentions(build, head_norms=("q_norm", "k_norm"))
    return build.decoder(
        [
            build.layer(name, attention, _feed_forward(build, f"{name}.mlp", index))
            for index, (name, attention) in enumerate(attentions.items())
        ]
    )


def _feed_forward(build: Builder, name: str, index: int) -> Mlp | Moe:
    config = build.config
    config.ignore("intermediate_size")  # Only the dense layers read it, if there are any.
    count = getattr(config, "num_experts", 0)
    if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return build.mlp(name)
    active = config.num_experts_per_tok
    return Moe(
        router=build.router(f"{name}.gate", count),
        routing=RouterSpec(experts=count, active=active, is_normalized=config.norm_topk_prob),
        experts=build.experts(f"{name}.experts", count, active, config.moe_intermediate_size),
    )
