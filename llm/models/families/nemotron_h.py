"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from llm.layers.attention import Attention
from llm.layers.block import Block, Layer, Residual
from llm.layers.decoder import Decoder
from llm.layers.mamba2 import Mamba2
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder, activation_named
from llm.models.families.deepseek import sigmoid_routing
from llm.models.options import Options
from llm.models.recurrent import mamba2_block
from llm.models.registry import family
from llm.ops.moe import ExpertsSpec, RouterSpec
from llm.weights.specs import Matrix, Part, linear_matrix, linear_part

_NO_EFFECT = (
    # These choose among transformers' own kernels and precisions.
    *("use_mamba_kernels", "chunk_size", "mamba_ssm_cache_dtype", "residual_in_fp32"),
    *("moe_shared_expert_overlap", "num_logits_to_keep"),
    # These set the weights before training.
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    # Other options state the same sizes, and biases are read where they are stored.
    *("expand", "n_shared_experts", "use_bias", "mamba_proj_bias"),
    *("num_nextn_predict_layers", "mtp_layers_block_type"),
)


@family("nemotron_h")
def nemotron_h(config: Options) -> Decoder:
    config.ignore(*_NO_EFFECT)
    build = Builder(config, config.layer_norm_epsilon, activation_named(config.mlp_hidden_act))
    blocks: dict[str, Callable[[Builder, str], Block]] = {
        "linear_attention": _mamba,
        "full_attention": _attention,
        "mlp": _mlp,
        "moe": _moe,
    }
    kinds = build.layer_types(*blocks)
    for absent in blocks.keys() - set(kinds):
        blocks[absent](build, "unused")  # Reads the options of a block that this model lacks.
    layers: list[Layer] = [
        (Residual(norm=build.norm(f"{name}.norm"), block=blocks[kind](build, f"{name}.mixer")),)
        for name, kind in zip(build.layer_names, kinds, strict=True)
    ]
    return build.decoder(layers, embedding="embeddings", final_norm="norm_f", skipped=(r"^mtp\.",))


def _attention(build: Builder, name: str) -> Attention:
    return build.attention(name)  # It has no RoPE: the Mamba layers tell positions apart.


def _mamba(build: Builder, name: str) -> Mamba2:
    config = build.config
    return mamba2_block(
        build,
        name,
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        has_conv_bias=config.use_conv_bias,
        conv_activation=activation_named(config.mamba_hidden_act),
        step_limits=config.time_step_limit,
    )


def _mlp(build: Builder, name: str, width: int | None = None) -> Mlp:
    width = width or build.config.intermediate_size
    return Mlp(
        up=linear_matrix(f"{name}.up_proj", width, build.hidden),
        down=linear_matrix(f"{name}.down_proj", build.hidden, width),
        activation=build.activation,
    )


def _moe(build: Builder, name: str) -> Moe:
    config, hidden = build.config, build.hidden
    routing = sigmoid_routing(config, f"{name}.gate")
    width, latent = config.moe_intermediate_size, config.moe_latent_size
    moe = Moe(
        router=build.router(f"{name}.gate", routing.experts),
        routing=routing,
        experts=ExpertsSpec(
            up=_stack(f"{name}.experts", "up_proj", routing, width, latent or hidden),
            down=_stack(f"{name}.experts", "down_proj", routing, latent or hidden, width),
            activation=build.activation,
        ),
        shared=_mlp(build, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size),
    )
    if not latent:
        return moe
    return replace(
        moe,
        to_latent=linear_matrix(f"{name}.fc1_latent_proj", latent, hidden),
        from_latent=linear_matrix(f"{name}.fc2_latent_proj", hidden, latent),
    )


def _stack(name: str, module: str, routing: RouterSpec, outputs: int, inputs: int) -> Matrix:
    one_by_one = linear_part(f"{name}.{{}}.{module}", outputs, inputs)
    stacked = Part(name=f"{name}.{module}", shape=(routing.experts, outputs, inputs))
    return Matrix(
        inputs=inputs,
        outputs=outputs,
        layouts=((one_by_one,), (stacked,)),
        count=routing.experts,
        active=routing.active,
    )
