"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

import torch

from llm.layers.decoder import Decoder
from llm.layers.moe import Moe
from llm.models.builder import Builder, deinterleaved
from llm.models.families.llama import windowed_attentions
from llm.models.options import Options
from llm.models.registry import family
from llm.ops.activation import Activation
from llm.ops.moe import RouterSpec
from llm.weights.specs import Part, Vector


@family("gpt_oss")
def gpt_oss(config: Options) -> Decoder:
    swiglu = Activation("silu", slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1)
    build, layers = Builder(config, config.rms_norm_eps, swiglu), []
    for name, attention in windowed_attentions(build).items():
        sinks = Vector(name=f"{name}.self_attn.sinks", shape=(attention.spec.heads,))
        with_sinks = replace(attention, spec=replace(attention.spec, sinks=sinks))
        layers.append(build.layer(name, with_sinks, _moe(build, f"{name}.mlp")))
    return build.decoder(layers)


def _moe(build: Builder, name: str) -> Moe:
    config = build.config
    count, active = config.num_local_experts, config.num_experts_per_tok
    width = config.intermediate_size
    up = Part(
        name=f"{name}.experts.gate_up_proj",
        shape=(count, 2 * width, build.hidden),
        bias=f"{name}.experts.gate_up_proj_bias",
        is_transposed=True,
        rows=deinterleaved(torch.arange(2 * width)),
    )
    down = Part(
        name=f"{name}.experts.down_proj",
        shape=(count, build.hidden, width),
        bias=f"{name}.experts.down_proj_bias",
        is_transposed=True,
    )
    return Moe(
        router=build.router(f"{name}.router", count),
        routing=RouterSpec(experts=count, active=active),
        experts=build.experts(f"{name}.experts", count, active, width, stacked=(up, down)),
    )
