"""Qwen2, Qwen3, Qwen3-Next and Qwen3.5. A model that also sees is stored as its text model."""

from dataclasses import replace

import torch
from torch import Tensor

from llm.weights.gguf.architectures.common import (
    NAMES,
    Config,
    experts_config,
    layer_types,
    llama_config,
    mlp_names,
)
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import (
    Conversion,
    Undo,
    columns_from,
    depthwise,
    in_turn,
    log_of_rates,
    minus_one,
    rows_from,
)
from llm.weights.quantized import dense

_DELTANET_NAMES = NAMES | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **mlp_names("mlp.shared_expert", "_shexp"),
}
_DELTANET_UNDO: dict[str, Undo] = {
    **{name: minus_one for name in NAMES if name.endswith("norm")},
    "ssm_conv1d": depthwise,
    "ssm_a": log_of_rates,
    # It is one row, which some files store as a vector.
    "ffn_gate_inp_shexp": lambda weight: dense(weight).reshape(1, -1),
}


def qwen2(given: Hyperparameters) -> Conversion:
    return Conversion(config=llama_config(given, "qwen2"), names=NAMES)


def qwen3(given: Hyperparameters) -> Conversion:
    config = llama_config(given, "qwen3")
    if given.architecture.endswith("moe"):
        config |= _experts(given) | {"model_type": "qwen3_moe"}
    return Conversion(config=config, names=NAMES)


def qwen3_next(given: Hyperparameters) -> Conversion:
    return _deltanet(given, "qwen3_next")


def qwen3_5(given: Hyperparameters) -> Conversion:
    """GGUF orders the value heads so that their key heads take turns."""
    is_dense = given.architecture == "qwen35"
    conversion = _deltanet(given, "qwen3_5_text" if is_dense else "qwen3_5_moe_text")
    config = conversion.config
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    if heads == key_heads:
        return conversion

    def order(width: int) -> Tensor:
        return torch.arange(heads * width).view(key_heads, -1, width).transpose(0, 1).flatten()

    values = order(config["linear_value_head_dim"])
    before_values = 2 * key_heads * config["linear_key_head_dim"]
    channels = rows_from(torch.cat([torch.arange(before_values), before_values + values]))
    by_head = rows_from(order(1))
    undo = _DELTANET_UNDO | {
        "attn_qkv": channels,
        "attn_gate": rows_from(values),
        **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_dt.bias"), by_head),
        "ssm_conv1d": in_turn(depthwise, channels),
        "ssm_a": in_turn(log_of_rates, by_head),
        "ssm_out": columns_from(values),
    }
    return replace(conversion, undo=undo)


def _experts(given: Hyperparameters) -> Config:
    given.require("expert_weights_norm", True)
    has_router = given.layers_with("ffn_gate_inp.weight")
    return experts_config(given, "num_experts") | {
        "moe_intermediate_size": given.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
        "mlp_only_layers": [layer for layer, has in enumerate(has_router) if not has],
    }


def _deltanet(given: Hyperparameters, model_type: str) -> Conversion:
    heads, key_heads = given.size("ssm.time_step_rank"), given.size("ssm.group_count")
    width = given.size("ssm.inner_size")
    if width % heads or heads % key_heads:
        reason = f"does not fit {width} values and {key_heads} key heads"
        raise given.refusal("ssm.time_step_rank", reason)
    config = llama_config(given, model_type) | {
        "layer_types": layer_types(given.layers_with("ssm_out.weight"), "linear_attention"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": width // heads,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": given.size("ssm.state_size", times=key_heads),
        "linear_conv_kernel_dim": given.size("ssm.conv_kernel"),
    }
    if model_type != "qwen3_5_text":
        shared = given.size("expert_shared_feed_forward_length", 0)
        config |= _experts(given) | {"shared_expert_intermediate_size": shared}
    return Conversion(
        config=config, names=_DELTANET_NAMES, undo=_DELTANET_UNDO, has_gated_queries=True
    )
