"""Llama, Mistral, Mixtral, and the other architectures that differ little from them."""

from llm.weights.gguf.architectures.common import (
    NAMES,
    SIGMOID,
    experts_config,
    layer_types,
    llama_config,
    mlp_names,
    rope_pairs_apart,
    sliding_window,
    windows_config,
)
from llm.weights.gguf.architectures.rope import local_rope, original_context
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion

_MAVERICK_EXPERTS = 128


def llama(given: Hyperparameters) -> Conversion:
    window = sliding_window(given)
    config = llama_config(given, "mistral" if window else "llama") | {"sliding_window": window}
    if given.size("expert_count", 0):
        config |= {"model_type": "mixtral"} | experts_config(given, "num_local_experts")
    names = NAMES | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **mlp_names("block_sparse_moe.experts.{}", "_exps", ("w1", "w3", "w2")),
    }
    return Conversion(config=config, names=names, undo=rope_pairs_apart(given))


def mistral3(given: Hyperparameters) -> Conversion:
    config = llama_config(given, "mistral")
    config["sliding_window"] = sliding_window(given)
    if strength := given.number("attention.temperature_scale", 0.0):
        config["model_type"] = "ministral3"
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": strength,
            "original_max_position_embeddings": original_context(given),
        }
    return Conversion(config=config, names=NAMES, undo=rope_pairs_apart(given))


def smollm3(given: Hyperparameters) -> Conversion:
    has_rope = given.pattern("attention.rope_pattern", 4)
    config = llama_config(given, "smollm3") | {"no_rope_layers": list(map(int, has_rope))}
    return Conversion(config=config, names=NAMES, undo=rope_pairs_apart(given))


def llama4(given: Hyperparameters) -> Conversion:
    """The size of a chunk and the queries' scaling are not stored, and never vary."""
    config, experts = llama_config(given, "llama4_text"), given.size("expert_count", 0)
    given.require("attention.sliding_window", 8192, 0)
    has_chunks = sliding_window(given, 8192) is not None
    has_rope = given.pattern("attention.rope_pattern", 4 if has_chunks else 0)
    is_chunked = [has_chunks and each for each in has_rope]
    config |= {
        "no_rope_layers": list(map(int, has_rope)),
        "layer_types": layer_types(is_chunked, "chunked_attention"),
        "use_qk_norm": experts != _MAVERICK_EXPERTS,
        "moe_layers": [i for i, has in enumerate(given.layers_with("ffn_gate_inp.weight")) if has],
        "intermediate_size_mlp": config["intermediate_size"],
        "intermediate_size": given.size("expert_feed_forward_length", 0),
        **(experts_config(given, "num_local_experts", SIGMOID) if experts else {}),
    }
    names = NAMES | {
        **mlp_names("feed_forward"),
        "ffn_gate_inp": "feed_forward.router",
        **mlp_names("feed_forward.experts.{}", "_exps"),
        **mlp_names("feed_forward.shared_expert", "_shexp"),
    }
    return Conversion(config=config, names=names)


def phi3(given: Hyperparameters) -> Conversion:
    config = llama_config(given, "phi3") | {
        "sliding_window": sliding_window(given),
        "original_max_position_embeddings": original_context(given),
    }
    return Conversion(config=config, names=NAMES | {"ffn_up": "mlp.gate_up_proj"})


def olmo2(given: Hyperparameters) -> Conversion:
    """OLMo 2 is OLMo 3 without sliding windows."""
    config = llama_config(given, "olmo3") | windows_config(given, period=4)
    full = config["rope_parameters"]
    sliding = local_rope(given, full["rope_theta"])
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
    return Conversion(config=config, names=NAMES | {"post_ffw_norm": "post_feedforward_layernorm"})


def gpt_oss(given: Hyperparameters) -> Conversion:
    config = {
        **llama_config(given, "gpt_oss", truncate=False),
        **windows_config(given, period=2),
        **experts_config(given, "num_local_experts"),
        "intermediate_size": given.size("expert_feed_forward_length"),
    }
    names = NAMES | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    return Conversion(config=config, names=names)
