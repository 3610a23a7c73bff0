"""Changes to the small random checkpoint, for every family and option.

`make_small(folder, **VARIANTS[name])` writes one. `REAL_SHAPES` are published models with few
layers, heads and experts, but with their own head sizes.
"""


def draw_like_trained(model):
    """Gives every block a like share of the logits, and recurrent heads short and long memories."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-4, 1)
        elif name.endswith("dt_bias"):
            tensor.normal_(-2, 1)
        elif name.endswith(("expert_bias", "correction_bias")):
            tensor.normal_(0, 0.1)
        elif name.endswith("sinks"):
            tensor.normal_(3, 1)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:
            tensor *= 1.5 * len(tensor) ** -0.5  # Its attention has no scale of its own.
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
            if name.endswith(("q_proj.weight", "q_b_proj.weight")):
                tensor *= 2  # Otherwise attention is near to a mean, whatever the positions.


def yarn(theta, factor, original, **more):
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original,
    } | more


def real_shape(model_type, *options, **more):
    merged = {"hidden_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
    for each in (*options, more):
        merged |= each
    return {"model_type": model_type, "edit": draw_like_trained, "pad_token_id": 0} | merged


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
ODD_SHAPES = {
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
    "granite_4_mamba_groups": {
        "model_type": "granitemoehybrid",
        **GRANITE_4,
        "layer_types": ["mamba", "attention"],
        "mamba_d_state": 20,
        "mamba_n_groups": 2,
    },
    "gemma2": {"model_type": "gemma2", **OTHERS["gemma2"]},
    "granite_4_no_rope": {"model_type": "granitemoehybrid", **GRANITE_4},
}

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION = TOWER | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
GEMMA_4_VISION = TOWER | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 4,
}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True}
QWEN_VL = {"head_dim": 128, "rope_parameters": MULTIMODAL_ROPE | {"mrope_section": [24, 20, 20]}}
DELTANET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_3_5 = DELTANET | {
    "rope_parameters": MULTIMODAL_ROPE
    | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 42}
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 40,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
MLA = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 48, "rms_norm_eps": 1e-2}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 34}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK_2 = MLA | {
    "first_k_dense_replace": 1,
    "rope_parameters": yarn(1e4, 40.0, 128, mscale=0.707, mscale_all_dim=0.707),
    "max_position_embeddings": 5120,
}
LFM_2 = {"layer_types": ["conv", "full_attention"], "head_dim": 64}
NEMOTRON = {"head_dim": 128, "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2}
PIXTRAL = {"model_type": "mistral3", "vision_config": VISION | {"head_dim": 8}}
LLAMA_4 = EXPERTS | {
    "head_dim": 128,
    "intermediate_size_mlp": 110,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 100,
    "floor_scale": 32,
    "attn_scale": 0.3,
    "rope_parameters": LLAMA_3,
}
REAL_SHAPES = {
    "qwen3_5": real_shape(
        "qwen3_5_text",
        QWEN_3_5,
        wrapper={
            "model_type": "qwen3_5",
            "vision_config": QWEN_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe": real_shape(
        "qwen3_5_moe_text",
        QWEN_3_5,
        SHARED_EXPERT,
        wrapper={"model_type": "qwen3_5_moe", "vision_config": QWEN_VISION},
    ),
    "llava": real_shape(
        "llama", head_dim=64, wrapper={"model_type": "llava", "vision_config": VISION}
    ),
    "qwen3_next": real_shape("qwen3_next", DELTANET, SHARED_EXPERT, mlp_only_layers=[0]),
    "qwen3_vl": real_shape(
        "qwen3_vl_text", QWEN_VL, wrapper={"model_type": "qwen3_vl", "vision_config": QWEN_VISION}
    ),
    "qwen3_vl_moe": real_shape(
        "qwen3_vl_moe_text",
        QWEN_VL,
        QWEN_EXPERTS,
        wrapper={"model_type": "qwen3_vl_moe", "vision_config": QWEN_VISION},
    ),
    "gemma4": real_shape(
        "gemma4_unified_text",
        GEMMA_4,
        KEYS_AS_VALUES,
        num_global_key_value_heads=2,
        wrapper={"model_type": "gemma4_unified"},
    ),
    "gemma4_moe": real_shape(
        "gemma4_text",
        GEMMA_4,
        KEYS_AS_VALUES,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=3,
        moe_intermediate_size=34,
        wrapper={"model_type": "gemma4", "vision_config": GEMMA_4_VISION},
    ),
    "gemma4_shared_kv": real_shape(
        "gemma4_text",
        GEMMA_4,
        num_hidden_layers=5,
        layer_types=["sliding_attention", *GEMMA_4["layer_types"] * 2],
        num_attention_heads=2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=24,
        vocab_size_per_layer_input=300,
    ),
    "gpt_oss": real_shape(
        "gpt_oss",
        EXPERTS,
        head_dim=64,
        sliding_window=128,
        swiglu_limit=1.5,
        rope_parameters=yarn(150000.0, 8.0, 128, truncate=False),
    ),
    "deepseek_v2": real_shape(
        "deepseek_v2", DEEPSEEK_2, GROUPED, topk_method="group_limited_greedy"
    ),
    "deepseek_v2_lite": real_shape("deepseek_v2", DEEPSEEK_2, ROUTED, q_lora_rank=None),
    "deepseek_v3": real_shape(
        "deepseek_v3",
        MLA,
        GROUPED,
        first_k_dense_replace=1,
        rope_parameters=yarn(1e4, 8.0, 128, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4_moe": real_shape(
        "glm4_moe",
        ROUTED,
        head_dim=128,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "glm4_flash": real_shape("glm4_moe_lite", MLA, ROUTED, num_nextn_predict_layers=1),
    "lfm2": real_shape("lfm2", LFM_2, block_multiple_of=16, conv_bias=True),
    "lfm2_moe": real_shape(
        "lfm2_moe", LFM_2, QWEN_EXPERTS, num_dense_layers=1, routed_scaling_factor=1.5
    ),
    "granite_4_mamba": real_shape(
        "granitemoehybrid",
        GRANITE_4,
        EXPERTS,
        layer_types=["mamba", "attention"],
        hidden_size=128,
        head_dim=32,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=128,
    ),
    "nemotron_h": real_shape(
        "nemotron_h", NEMOTRON, hybrid_override_pattern="M*-M", time_step_limit=(0.05, 0.5)
    ),
    "nemotron_3": real_shape(
        "nemotron_h",
        NEMOTRON,
        GROUPED,
        hybrid_override_pattern="M*E",
        moe_latent_size=40,
        moe_shared_expert_intermediate_size=42,
    ),
    "ministral3": real_shape(
        "ministral3",
        head_dim=128,
        rope_parameters=yarn(
            1e6, 16.0, 64, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
        ),
        wrapper=PIXTRAL | {"tie_word_embeddings": False},
    ),
    "mistral_small_3": real_shape("mistral", head_dim=128, sliding_window=None, wrapper=PIXTRAL),
    "gemma3_wrapped": real_shape(
        "gemma3_text",
        head_dim=256,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=40,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        },
        wrapper={"model_type": "gemma3", "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "llama4_scout": real_shape(
        "llama4_text",
        LLAMA_4,
        num_experts_per_tok=1,
        wrapper={
            "model_type": "llama4",
            "vision_config": VISION
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        },
    ),
    "llama4_maverick": real_shape(
        "llama4_text", LLAMA_4, use_qk_norm=False, interleave_moe_layer_step=2
    ),
    "olmo3": real_shape(
        "olmo3",
        head_dim=128,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=40,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            "full_attention": yarn(5e5, 8.0, 128),
        },
    ),
    "smollm3": real_shape("smollm3", head_dim=128, no_rope_layer_interval=2, bos_token_id=1),
}
OTHER_WRAPPERS = {
    "lfm2": {"model_type": "lfm2_vl", "vision_config": VISION, "projector_hidden_size": 16},
    "deepseek_v3": {
        "model_type": "kimi_k25",
        "vision_config": TOWER | {"num_attention_heads": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
}
VARIANTS = ODD_SHAPES | REAL_SHAPES
