"""Granite 3 and 4: dense or with experts, and with or without Mamba-2 layers."""

from dataclasses import replace

from llm.layers.attention import Attention
from llm.layers.block import Layer
from llm.layers.decoder import Decoder
from llm.layers.mamba2 import Mamba2
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder, either
from llm.models.options import Options
from llm.models.recurrent import mamba2_block
from llm.models.registry import family
from llm.ops.moe import RouterSpec
from llm.weights.specs import Part


@family("granite", "granitemoe")
def granite_3(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config), []
    for name in build.layer_names:
        is_dense = config.model_type == "granite"
        feed_forward = build.mlp(f"{name}.mlp") if is_dense else _moe(build, name, shared=None)
        attention = _attention(build, name, has_rope=True)
        layers.append(build.layer(name, attention, feed_forward, config.residual_multiplier))
    return _decoder(build, layers)


@family("granitemoehybrid")
def granite_4(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config), []
    kinds = build.layer_types("full_attention", "linear_attention")
    has_rope = config.position_embedding_type == "rope"
    # Each of these is read below wherever the model has a layer that it applies to.
    config.ignore("rope_parameters", "intermediate_size", "num_experts_per_tok", "time_step_limit")
    config.ignore(*(name for name in vars(config.unwrapped) if name.startswith("mamba_")))
    config.ignore("num_attention_heads", "num_key_value_heads", "attention_multiplier")
    for name, kind in zip(build.layer_names, kinds, strict=True):
        if kind == "full_attention":
            mixer: Attention | Mamba2 = _attention(build, name, has_rope)
        else:
            mixer = _mamba(build, f"{name}.mamba")
        shared = _shared_mlp(build, f"{name}.shared_mlp")
        feed_forward = _moe(build, name, shared) if config.num_local_experts else shared
        layers.append(build.layer(name, mixer, feed_forward, config.residual_multiplier))
    return _decoder(build, layers)


def _attention(build: Builder, name: str, has_rope: bool) -> Attention:
    rope = build.rope() if has_rope else None
    return build.attention(f"{name}.self_attn", rope=rope, scale=build.config.attention_multiplier)


def _mamba(build: Builder, name: str) -> Mamba2:
    config = build.config
    return mamba2_block(
        build,
        name,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        has_conv_bias=config.mamba_conv_bias,
        conv_activation=build.activation,
        step_limits=config.time_step_limit,
    )


def _shared_mlp(build: Builder, name: str) -> Mlp:
    width = build.config.shared_intermediate_size
    mlp = build.mlp(name, width, ("input_linear", "output_linear"))
    return replace(mlp, up=either(mlp.up, build.mlp(name, width).up))  # GGUF splits it.


def _moe(build: Builder, layer: str, shared: Mlp | None) -> Moe:
    config, name = build.config, f"{layer}.block_sparse_moe"
    count, active = config.num_local_experts, config.num_experts_per_tok
    width = config.intermediate_size
    up = Part(name=f"{name}.input_linear.weight", shape=(count, 2 * width, build.hidden))
    down = Part(name=f"{name}.output_linear.weight", shape=(count, build.hidden, width))
    return Moe(
        router=build.router(f"{name}.router.layer", count),
        routing=RouterSpec(experts=count, active=active),
        experts=build.experts(f"{name}.experts", count, active, width, stacked=(up, down)),
        shared=shared,
    )


def _decoder(build: Builder, layers: list[Layer]) -> Decoder:
    config = build.config
    return build.decoder(
        layers, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )
