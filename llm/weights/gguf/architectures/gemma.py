"""Gemma 2, 3 and 4."""

from llm.errors import LoadError
from llm.weights.gguf.architectures.common import (
    NAMES,
    Config,
    base_config,
    head_dim,
    llama_config,
    mlp_names,
    windows_config,
)
from llm.weights.gguf.architectures.rope import DEFAULT_THETA, local_rope, share
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion, minus_one

_NAMES = NAMES | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_UNDO = {name: minus_one for name in _NAMES if name.endswith("norm")}
_GEMMA_4_NAMES = _NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **mlp_names("experts.{}", "_exps"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
# A RoPE frequency that is divided by this much stands for zero.
_ENDLESS = 1e29


def gemma2(given: Hyperparameters) -> Conversion:
    config = {
        **llama_config(given, "gemma2"),
        **windows_config(given, period=2, default=4096),
        "query_pre_attn_scalar": _query_scalar(given, layers_of_27b=46),
        "attn_logit_softcapping": given.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": given.number("final_logit_softcapping", 30.0),
    }
    return Conversion(config=config, names=_NAMES, undo=_UNDO)


def gemma3(given: Hyperparameters) -> Conversion:
    config = {
        **llama_config(given, "gemma3_text"),
        **windows_config(given, period=6),
        "query_pre_attn_scalar": _query_scalar(given, layers_of_27b=62),
        "final_logit_softcapping": given.number("final_logit_softcapping", 0.0) or None,
    }
    config["rope_parameters"] = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": local_rope(given, DEFAULT_THETA),
    }
    return Conversion(config=config, names=_NAMES, undo=_UNDO)


def gemma4(given: Hyperparameters) -> Conversion:
    config = base_config(given, "gemma4_text") | windows_config(given, period=6)
    kinds, heads = config["layer_types"], config["num_attention_heads"]
    if kinds[-1] != "full_attention":  # transformers would change it.
        raise given.refusal("attention.sliding_window_pattern", "ends in a sliding layer")
    full_dim, sliding_dim = head_dim(given), given.size("attention.key_length_swa", times=heads)
    given.require("rope.dimension_count", full_dim)
    given.require("rope.dimension_count_swa", sliding_dim)
    kv_heads = dict(zip(kinds, given.sizes("attention.head_count_kv", heads), strict=True))
    widths = given.sizes("feed_forward_length")
    has_keys, has_values = given.layers_with("attn_k.weight"), given.layers_with("attn_v.weight")
    config |= {
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "head_dim": sliding_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": given.count("attention.shared_kv_layers", 0, most=given.layers),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "final_logit_softcapping": given.number("final_logit_softcapping", 0.0) or None,
        "rope_parameters": {
            "full_attention": _proportional_rope(given, full_dim // 2),
            "sliding_attention": local_rope(given, DEFAULT_THETA),
        },
        **_per_layer_inputs(given),
    }
    if experts := given.size("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": given.size("expert_used_count"),
            "moe_intermediate_size": given.size("expert_feed_forward_length"),
        }
    return Conversion(config=config, names=_GEMMA_4_NAMES)


def _query_scalar(given: Hyperparameters, layers_of_27b: int) -> int:
    """It is not stored, and only the largest model's differs from the width of a head."""
    if given.layers == layers_of_27b:
        return given.size("embedding_length") // given.size("attention.head_count")
    return head_dim(given)


def _proportional_rope(given: Hyperparameters, pairs: int) -> Config:
    divisors = given.factors("rope_freqs.weight", pairs)
    turned = divisors.count(1.0)
    if not turned or any(each < _ENDLESS for each in divisors[turned:]):
        raise LoadError("rope_freqs.weight does not describe proportional RoPE")
    return {
        "rope_type": "proportional",
        "rope_theta": given.number("rope.freq_base", DEFAULT_THETA),
        "partial_rotary_factor": share(turned, pairs),
    }


def _per_layer_inputs(given: Hyperparameters) -> Config:
    width = given.size("embedding_length_per_layer_input", 0, times=given.layers)
    table = "per_layer_token_embd.weight" if width else "token_embd.weight"
    return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": given.rows(table)}
