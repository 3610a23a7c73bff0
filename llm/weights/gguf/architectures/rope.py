"""Turns GGUF's RoPE keys and factor tensors into transformers' `rope_parameters`."""

import math
from typing import Any

from llm.weights.gguf.hyperparameters import LONGEST_CONTEXT, Hyperparameters

DEFAULT_THETA = 10000.0


def rope_parameters(given: Hyperparameters, head_dim: int, truncate: bool = True) -> dict[str, Any]:
    """The entries of a config that describe RoPE."""
    width = given.count("rope.dimension_count", head_dim, least=2, most=head_dim)
    if width % 2:
        raise given.refusal("rope.dimension_count", f"gives RoPE an odd width, {width}")
    parameters = {
        "rope_theta": given.number("rope.freq_base", DEFAULT_THETA),
        "partial_rotary_factor": share(width, head_dim),
        **_scaling(given, width // 2, truncate),
    }
    config: dict[str, Any] = {"rope_parameters": parameters}
    if sections := given.get("rope.dimension_sections", list[int], []):
        config["rope_sections"] = sections
    if given.has("rope_freqs.weight"):  # All that is left of Llama 3's scaling.
        config["rope_divisors"] = given.factors("rope_freqs.weight", width // 2)
    return config


def share(part: int, whole: int) -> float:
    """It is rounded up, since transformers finds the part again by rounding down."""
    return math.nextafter(part / whole, 1)


def local_rope(given: Hyperparameters, theta: float) -> dict[str, Any]:
    """The parameters of layers with a sliding window, which are never scaled."""
    return {"rope_type": "default", "rope_theta": given.number("rope.freq_base_swa", theta)}


def original_context(given: Hyperparameters) -> int:
    context = given.count("context_length", least=1, most=LONGEST_CONTEXT)
    return given.count("rope.scaling.original_context_length", 0, most=LONGEST_CONTEXT) or context


def _scaling(given: Hyperparameters, pairs: int, truncate: bool) -> dict[str, Any]:
    kind = given.get("rope.scaling.type", str, "linear")
    factor = given.number("rope.scaling.factor", given.number("rope.scale_linear", 1.0))
    has_factors = given.has("rope_factors_long.weight") or given.has("rope_factors_short.weight")
    if kind == "longrope" or has_factors:
        given.require("rope.scaling.type", "longrope", "none", "linear")
        given.require("rope.scaling.factor", 1.0, 0.0)
        return _longrope(given, pairs)
    given.require("rope.scaling.type", "linear", "yarn", "none")
    given.require("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        return _yarn(given, factor, truncate)
    given.ignore("rope.scaling.yarn_")
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    return {"rope_type": "linear", "factor": factor}


def _longrope(given: Hyperparameters, pairs: int) -> dict[str, Any]:
    original = original_context(given)
    return {
        "rope_type": "longrope",
        "factor": max(given.count("context_length", most=LONGEST_CONTEXT) / original, 1.0),
        "original_max_position_embeddings": original,
        "attention_factor": given.number("rope.scaling.attn_factor", 1.0),
        "short_factor": given.factors("rope_factors_short.weight", pairs),
        "long_factor": given.factors("rope_factors_long.weight", pairs),
    }


def _yarn(given: Hyperparameters, factor: float, truncate: bool) -> dict[str, Any]:
    given.require("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(given),
        "beta_fast": given.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": given.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": given.get("rope.scaling.yarn_truncate", bool, truncate),
    }
    # The key holds a config's `attention_factor`, or else its `attn_factor`. Only the latter is
    # ever below one, and neither transformers nor llama.cpp applies it.
    if (amplitude := given.number("rope.scaling.yarn_attn_factor", 0.0)) >= 1:
        parameters["attention_factor"] = amplitude
    if multiplier := given.number("rope.scaling.yarn_log_multiplier", 0.0):
        if given.architecture == "deepseek2":  # It stores a tenth of two equal values.
            parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
        else:
            parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return parameters
