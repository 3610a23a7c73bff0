"""LFM2, dense and with experts."""

from llm.weights.gguf.architectures.common import (
    NAMES,
    SIGMOID,
    experts_config,
    layer_types,
    llama_config,
    mlp_names,
)
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion, depthwise

_MLP_MODULES = ("w1", "w3", "w2")
_NAMES = NAMES | {
    "token_embd_norm": "embedding_norm",  # Despite both names, it is the final norm.
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    **mlp_names("feed_forward", "", _MLP_MODULES),
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **mlp_names("feed_forward.experts.{}", "_exps", _MLP_MODULES),
}


def lfm2(given: Hyperparameters) -> Conversion:
    config = llama_config(given, "lfm2")
    config |= {
        "norm_eps": config.pop("rms_norm_eps"),
        "layer_types": layer_types(given.layers_with("shortconv.conv.weight"), "conv"),
        "conv_L_cache": given.size("shortconv.l_cache"),
        "conv_bias": given.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,  # The stored width is the adjusted one.
    }
    if given.architecture == "lfm2moe":
        config |= experts_config(given, "num_experts", SIGMOID) | {
            "model_type": "lfm2_moe",
            "num_dense_layers": given.size("leading_dense_block_count", 0),
            "moe_intermediate_size": given.size("expert_feed_forward_length"),
            "use_expert_bias": given.has("exp_probs_b.bias"),
            "routed_scaling_factor": given.number("expert_weights_scale", 1.0),
        }
    return Conversion(config=config, names=_NAMES, undo={"shortconv.conv.weight": depthwise})
