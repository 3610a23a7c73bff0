"""The architectures that may have Mamba-2 layers: Granite and Nemotron-H."""

from llm.weights.gguf.architectures.common import (
    NAMES,
    SIGMOID,
    Config,
    attention_config,
    attention_names,
    base_config,
    experts_config,
    layer_types,
    llama_config,
    mlp_names,
    rope_pairs_apart,
)
from llm.weights.gguf.architectures.deepseek import routing_config
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion, Undo, depthwise, flattened, log_of_rates

_MAMBA_MODULES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_MAMBA_UNDO: dict[str, Undo] = {
    "ssm_conv1d.weight": depthwise,
    "ssm_a": log_of_rates,
    "ssm_d": flattened,
    "ssm_norm": flattened,
}
_GRANITE_NAMES = NAMES | {
    **{name: f"mamba.{module}" for name, module in _MAMBA_MODULES.items()},
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **mlp_names("block_sparse_moe.experts.{}", "_exps"),
}
_GRANITE_4_MLP = ("gate_proj", "up_proj", "output_linear")
_NEMOTRON_NAMES = {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "output": "lm_head",
    "attn_norm": "norm",
    **attention_names("mixer"),
    **{name: f"mixer.{module}" for name, module in _MAMBA_MODULES.items()},
    **mlp_names("mixer"),
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    **mlp_names("mixer.experts.{}", "_exps"),
    **mlp_names("mixer.shared_experts", "_shexp"),
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
# Each type of Nemotron's layers, with a tensor that only it has.
_NEMOTRON_LAYERS = {
    "linear_attention": "ssm_out.weight",
    "full_attention": "attn_output.weight",
    "moe": "ffn_gate_inp.weight",
}


def granite(given: Hyperparameters) -> Conversion:
    """A Granite 4 without Mamba layers is stored as a Granite 3, and mostly loads as one."""
    has_experts = bool(given.size("expert_count", 0))
    has_rope = given.get("rope.scaling.finetuned", bool, True)
    config = llama_config(given, "granitemoe" if has_experts else "granite")
    config |= {
        "attention_multiplier": given.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": given.number("embedding_scale", 1.0),
        "residual_multiplier": given.number("residual_scale", 1.0),
        "logits_scaling": given.number("logit_scale", 1.0),
        **(experts_config(given, "num_local_experts") if has_experts else {}),
    }
    names = _GRANITE_NAMES
    mlp_width = given.size("expert_shared_feed_forward_length", config["intermediate_size"])
    if given.has("ssm_out.weight") or given.has("ffn_up_shexp.weight") or not has_rope:
        config = {"num_local_experts": 0} | config | _granite_mamba(given)
        config |= {
            "model_type": "granitemoehybrid",
            "position_embedding_type": "rope" if has_rope else "nope",
            "shared_intermediate_size": mlp_width,
        }
        names = names | mlp_names("shared_mlp", "_shexp" if has_experts else "", _GRANITE_4_MLP)
    elif not has_experts:
        config["intermediate_size"] = mlp_width
    return Conversion(config=config, names=names, undo=_MAMBA_UNDO | rope_pairs_apart(given))


def nemotron_h(given: Hyperparameters) -> Conversion:
    # Without RoPE, it does not matter that the queries' and the keys' rows were reordered alike.
    given.ignore("rope.")
    kinds = ["mlp"] * given.layers
    for kind, tensor in _NEMOTRON_LAYERS.items():
        layers = zip(given.layers_with(tensor), kinds, strict=True)
        kinds = [kind if has else other for has, other in layers]
    heads = given.size("ssm.time_step_rank")
    groups, epsilon = given.size("ssm.group_count"), "attention.layer_norm_epsilon"
    config = {
        **base_config(given, "nemotron_h"),
        **attention_config(given),
        "layers_block_type": kinds,
        "layer_norm_epsilon": (
            given.number("attention.layer_norm_rms_epsilon", 0.0) or given.number(epsilon)
        ),
        "mamba_num_heads": heads,
        "mamba_head_dim": given.size("ssm.inner_size") // heads,
        "n_groups": groups,
        "ssm_state_size": given.size("ssm.state_size", times=groups),
        "conv_kernel": given.size("ssm.conv_kernel"),
        "use_conv_bias": given.has("ssm_conv1d.bias"),
    }
    given.ignore(epsilon)
    if "mlp" in kinds:  # The metadata says zero if the converter took the model for a mixture.
        config["intermediate_size"] = given.rows(f"blk.{kinds.index('mlp')}.ffn_up.weight")
    if given.size("expert_count", 0):
        config |= routing_config(given, SIGMOID) | {
            "moe_shared_expert_intermediate_size": given.size("expert_shared_feed_forward_length"),
            "moe_latent_size": given.size("moe_latent_size", 0) or None,
        }
    return Conversion(config=config, names=_NEMOTRON_NAMES, undo=_MAMBA_UNDO)


def _granite_mamba(given: Hyperparameters) -> Config:
    is_mamba = given.layers_with("ssm_out.weight")
    config = {"layer_types": layer_types(is_mamba, "linear_attention")}
    if not any(is_mamba):
        return config | {"mamba_n_heads": 1}  # transformers checks that it divides their width.
    groups = given.size("ssm.group_count")
    return config | {
        "mamba_n_heads": given.size("ssm.time_step_rank"),
        "mamba_expand": given.size("ssm.inner_size") // given.size("embedding_length"),
        "mamba_n_groups": groups,
        "mamba_d_state": given.size("ssm.state_size", times=groups),
        "mamba_d_conv": given.size("ssm.conv_kernel"),
        "mamba_conv_bias": given.has("ssm_conv1d.bias"),
    }
