"""Changes to the small random checkpoint, for every family and option."""

GRANITE_SCALES = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "logits_scaling": 2,
    "hidden_size": 70,
}
GRANITE_4 = GRANITE_SCALES | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 50,
    "mamba_n_heads": 10,
    "mamba_d_head": 14,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 7,
    "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
}
PHI_3 = {"pad_token_id": 0, "original_max_position_embeddings": 128}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 270, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 34}
OTHERS = {
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0},
    "gpt_neox": {},
    "olmo2": {},
    "starcoder2": {"sliding_window": 40},
    "llama": {"hidden_act": "relu"},
}
VARIANTS = {
    "sharded": {"shard_size": "100KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no_grouping": {"num_key_value_heads": 5},
    "wide_heads": {"head_dim": 256, "initializer_range": 0.05},
    "llama3_rope": {"rope_parameters": LLAMA_3},
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "yarn_rope": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        }
    },
    "longrope": {"model_type": "phi3", **PHI_3, "rope_parameters": LONG_ROPE},
    "mistral": {"model_type": "mistral", "sliding_window": 50},
    "qwen2": {"model_type": "qwen2", **SECOND_LAYER_SLIDES},
    "qwen3": {"model_type": "qwen3"},
    "phi3": {"model_type": "phi3", **PHI_3, "sliding_window": 300, "partial_rotary_factor": 0.6},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 20,
    },
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen3_moe": {"model_type": "qwen3_moe", **QWEN_EXPERTS, "mlp_only_layers": [0]},
    "qwen3_moe_normalized": {"model_type": "qwen3_moe", **QWEN_EXPERTS, "norm_topk_prob": True},
    "granite_moe": {"model_type": "granitemoe", **GRANITE_SCALES, **EXPERTS},
    "granite_4_moe": {"model_type": "granitemoehybrid", **GRANITE_4 | EXPERTS},
    "granite": {"model_type": "granite", **GRANITE_SCALES},
    "granite_4": {"model_type": "granitemoehybrid", "position_embedding_type": "rope", **GRANITE_4},
    "granite_4_no_rope": {"model_type": "granitemoehybrid", **GRANITE_4},
}
