"""Mixtral."""

from llm.layers.decoder import Decoder
from llm.layers.moe import Moe
from llm.models.builder import Builder
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family
from llm.ops.moe import RouterSpec


@family("mixtral")
def mixtral(config: Options) -> Decoder:
    build = Builder.for_llama_like(config)
    count, active = config.num_local_experts, config.num_experts_per_tok

    def moe(name: str) -> Moe:
        width, names = config.intermediate_size, ("w1", "w3", "w2")
        return Moe(
            router=build.router(f"{name}.gate", count),
            routing=RouterSpec(experts=count, active=active),
            experts=build.experts(f"{name}.experts", count, active, width, names),
        )

    return build.decoder(
        [
            build.layer(name, attention, moe(f"{name}.block_sparse_moe"))
            for name, attention in windowed_attentions(build).items()
        ]
    )
