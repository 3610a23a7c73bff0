"""The names and the parts of a config that most architectures share."""

from typing import Any

import torch

from llm.weights.gguf.architectures.rope import rope_parameters
from llm.weights.gguf.hyperparameters import LONGEST_CONTEXT, Hyperparameters
from llm.weights.gguf.tensors import Undo, rows_from

Config = dict[str, Any]

# The values of `expert_gating_func`.
SOFTMAX, SIGMOID = 1, 2
MLP_MODULES = ("gate_proj", "up_proj", "down_proj")


def mlp_names(name: str, kind: str = "", modules: tuple[str, ...] = MLP_MODULES) -> dict[str, str]:
    """`kind` is `_exps` for routed experts, and `_shexp` for shared ones."""
    parts = zip(("gate", "up", "down"), modules, strict=True)
    return {f"ffn_{part}{kind}": f"{name}.{module}" for part, module in parts}


def attention_names(name: str) -> dict[str, str]:
    projections = {f"attn_{each}": f"{name}.{each}_proj" for each in "qkv"}
    norms = {f"attn_{each}_norm": f"{name}.{each}_norm" for each in "qk"}
    return projections | norms | {"attn_output": f"{name}.o_proj"}


NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **attention_names("self_attn"),
    # Architectures differ in which of these names they give to the norm before the MLP.
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **mlp_names("mlp"),
    "ffn_gate_inp": "mlp.gate",
    **mlp_names("mlp.experts.{}", "_exps"),
}


def base_config(given: Hyperparameters, model_type: str) -> Config:
    given.require("attention.causal", True)
    given.require("tensor_data_layout", "Meta AI original pth")
    heads = given.size("attention.head_count")
    return {
        "model_type": model_type,
        "vocab_size": given.rows("token_embd.weight"),
        "tie_word_embeddings": not given.has("output.weight"),
        "max_position_embeddings": given.count("context_length", least=1, most=LONGEST_CONTEXT),
        "num_hidden_layers": given.layers,
        "hidden_size": given.size("embedding_length"),
        "num_attention_heads": heads,
        # The tokenizer has these, and an architecture's defaults may lie outside the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def head_dim(given: Hyperparameters) -> int:
    heads = given.size("attention.head_count")
    usual = given.size("embedding_length") // heads
    return given.size("attention.key_length", usual or None, times=heads)


def attention_config(given: Hyperparameters) -> Config:
    heads, dim = given.size("attention.head_count"), head_dim(given)
    kv_heads = given.size("attention.head_count_kv", heads, times=dim)
    return {"num_key_value_heads": kv_heads, "head_dim": dim}


def llama_config(given: Hyperparameters, model_type: str, **rope_defaults: Any) -> Config:
    return {
        **base_config(given, model_type),
        **attention_config(given),
        **rope_parameters(given, head_dim(given), **rope_defaults),
        "intermediate_size": given.size("feed_forward_length", 0),
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
    }


def experts_config(given: Hyperparameters, count_name: str, gating: int = SOFTMAX) -> Config:
    given.require("expert_gating_func", gating, 0)
    return {
        count_name: given.size("expert_count"),
        "num_experts_per_tok": given.size("expert_used_count"),
    }


def sliding_window(given: Hyperparameters, default: int = 0) -> int | None:
    return given.count("attention.sliding_window", default, most=LONGEST_CONTEXT) or None


def windows_config(given: Hyperparameters, period: int, default: int = 0) -> Config:
    """Unless the file says otherwise, all layers slide but the last of each period."""
    window, pattern = sliding_window(given, default), "attention.sliding_window_pattern"
    slides = [bool(window) and each for each in given.pattern(pattern, period)]
    return {"sliding_window": window, "layer_types": layer_types(slides, "sliding_attention")}


def layer_types(flags: list[bool], kind: str) -> list[str]:
    return [kind if flag else "full_attention" for flag in flags]


def rope_pairs_apart(given: Hyperparameters) -> dict[str, Undo]:
    """For Llama and its kin, GGUF puts the two rows of each RoPE pair side by side."""
    config, dim = attention_config(given), head_dim(given)
    given.require("rope.dimension_count", dim)
    if dim % 2:
        raise given.refusal("attention.key_length", f"gives heads of an odd width, {dim}")

    def undo(heads: int) -> Undo:
        return rows_from(torch.arange(heads * dim).view(heads, 2, -1).mT.flatten())

    heads = given.size("attention.head_count")
    return {"attn_q": undo(heads), "attn_k": undo(config["num_key_value_heads"])}
