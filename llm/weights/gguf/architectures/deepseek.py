"""DeepSeek V2 and V3, which Kimi K2 and GLM Flash are stored as, and GLM 4.5 to 4.7."""

from llm.weights.gguf.architectures.common import (
    NAMES,
    SIGMOID,
    SOFTMAX,
    Config,
    base_config,
    experts_config,
    llama_config,
    mlp_names,
)
from llm.weights.gguf.architectures.rope import rope_parameters
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion

_NAMES = NAMES | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **mlp_names("mlp.shared_experts", "_shexp"),
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}


def deepseek(given: Hyperparameters) -> Conversion:
    is_v3 = given.has("exp_probs_b.bias")
    config = base_config(given, "deepseek_v3" if is_v3 else "deepseek_v2")
    heads = config["num_attention_heads"]
    # Files from before llama.cpp cached the latents give a head's widths under the usual keys.
    kind = "_mla" if given.size("attention.key_length_mla", 0) else ""
    given.ignore("attention.key_length")
    key_dim = given.size(f"attention.key_length{kind}", times=heads)
    rope_dim = given.count("rope.dimension_count", least=2, most=key_dim)
    config |= {
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "intermediate_size": given.size("feed_forward_length"),
        "num_key_value_heads": heads,
        "q_lora_rank": given.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": given.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": given.size(f"attention.value_length{kind}", times=heads),
        **rope_parameters(given, rope_dim),
        **_feed_forward(given, SIGMOID if is_v3 else SOFTMAX),
    }
    if not is_v3:
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    # Some files hold the keys' and values' matrix both whole and in halves.
    halves = dict.fromkeys(("attn_k_b", "attn_v_b") if given.has("attn_kv_b.weight") else ())
    return Conversion(config=config, names=_NAMES | halves)


def glm4_moe(given: Hyperparameters) -> Conversion:
    config = {
        **llama_config(given, "glm4_moe"),
        **_feed_forward(given, SIGMOID),
        "use_qk_norm": given.has("attn_q_norm.weight"),
    }
    return Conversion(config=config, names=_NAMES)


def routing_config(given: Hyperparameters, gating: int) -> Config:
    groups = given.size("expert_group_count", 1)
    return experts_config(given, "n_routed_experts", gating) | {
        "moe_intermediate_size": given.size("expert_feed_forward_length"),
        "n_group": groups,
        "topk_group": given.size("expert_group_used_count", groups),
        "norm_topk_prob": given.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": given.number("expert_weights_scale", 1.0),
    }


def _feed_forward(given: Hyperparameters, gating: int) -> Config:
    return routing_config(given, gating) | {
        "first_k_dense_replace": given.size("leading_dense_block_count", 0),
        "n_shared_experts": given.size("expert_shared_count", 0),
    }
