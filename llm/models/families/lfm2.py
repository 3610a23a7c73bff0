"""LFM2, dense and with experts: gated short convolutions, with attention in some layers."""

from dataclasses import replace

from llm.layers.attention import Attention
from llm.layers.block import Layer, Residual
from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.layers.short_conv import ShortConv
from llm.models.builder import Builder
from llm.models.options import Options
from llm.models.recurrent import conv_spec
from llm.models.registry import family, wrapper
from llm.ops.activation import IDENTITY, SILU
from llm.ops.moe import RouterSpec
from llm.weights.specs import Vector, linear_matrix

_MLP_NAMES = ("w1", "w3", "w2")

wrapper("lfm2_vl", towers=("vision_tower", "multi_modal_projector"))


@family("lfm2", "lfm2_moe")
def lfm2(config: Options) -> Decoder:
    config.ignore("full_attn_idxs")  # transformers has turned it into the layer types.
    build = Builder(config, config.norm_eps, SILU)
    layers: list[Layer] = []
    for index, kind in enumerate(build.layer_types("full_attention", "conv")):
        name = f"layers.{index}"
        mixer = _conv(build, name) if kind == "conv" else _attention(build, name)
        mlp = _feed_forward(build, f"{name}.feed_forward", index)
        layers.append(
            (
                Residual(norm=build.norm(f"{name}.operator_norm"), block=mixer),
                Residual(norm=build.norm(f"{name}.ffn_norm"), block=mlp),
            )
        )
    return build.decoder(layers, final_norm="embedding_norm")


def _attention(build: Builder, layer: str) -> Attention:
    name = f"{layer}.self_attn"
    attention = build.attention(name, rope=build.rope(), head_norms=("q_layernorm", "k_layernorm"))
    output = linear_matrix(f"{name}.out_proj", build.hidden, attention.output.inputs)
    return replace(attention, output=output)


def _conv(build: Builder, layer: str) -> ShortConv:
    config, hidden, name = build.config, build.hidden, f"{layer}.conv"
    return ShortConv(
        input=linear_matrix(f"{name}.in_proj", 3 * hidden, hidden),
        conv=conv_spec(f"{name}.conv", hidden, config.conv_L_cache, IDENTITY, config.conv_bias),
        output=linear_matrix(f"{name}.out_proj", hidden, hidden),
    )


def _feed_forward(build: Builder, name: str, index: int) -> Mlp | Moe:
    config, width = build.config, build.config.intermediate_size
    if config.model_type == "lfm2":
        return build.mlp(name, _adjusted_width(config), _MLP_NAMES)
    if index < config.num_dense_layers:
        return build.mlp(name, width, _MLP_NAMES)
    count, active = config.num_experts, config.num_experts_per_tok
    bias = Vector(name=f"{name}.expert_bias", shape=(count,))
    return Moe(
        router=build.router(f"{name}.gate", count),
        routing=RouterSpec(
            experts=count,
            active=active,
            scoring="sigmoid",
            bias=bias if config.use_expert_bias else None,
            is_normalized=config.norm_topk_prob,
            epsilon=1e-6,
            scale=config.routed_scaling_factor,
        ),
        experts=build.experts(
            f"{name}.experts", count, active, config.moe_intermediate_size, _MLP_NAMES
        ),
    )


def _adjusted_width(config: Options) -> int:
    """A dense model's config may state the width of an MLP without gates that is as large."""
    width: int = config.intermediate_size
    multiplier, multiple = config.block_ffn_dim_multiplier, config.block_multiple_of
    if not config.block_auto_adjust_ff_dim:
        return width
    width = 2 * width // 3
    return width if multiplier is None else -(-int(multiplier * width) // multiple) * multiple
