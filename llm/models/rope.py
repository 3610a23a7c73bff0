"""Reads a config's rotary position embeddings."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llm.errors import LoadError, UnsupportedError
from llm.media import COLUMN, ROW, TIME
from llm.models.options import Options
from llm.ops.rope import Rope
from llm.weights.specs import Vector

_STATIC_SCALINGS = ("linear", "llama3", "yarn", "longrope", "proportional")
# How many pairs each axis turns, where the config does not say.
_MULTIMODAL_SECTIONS = {
    "qwen3_vl_text": (24, 20, 20),
    "qwen3_vl_moe_text": (24, 20, 20),
    "qwen3_5_text": (11, 11, 10),
    "qwen3_5_moe_text": (11, 11, 10),
}


def read_rope(config: Options, head_dim: int, layer_type: str | None = None) -> Rope:
    """`layer_type` matters only where the config has parameters for each type of layer."""
    layer_type = None if "rope_type" in config.rope_parameters else layer_type
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, short_limit, amplitude = parameters["rope_type"], None, 1.0
    if kind == "default":
        width = int(head_dim * parameters.get("partial_rotary_factor", 1))
        short = long = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width)
    elif kind in _STATIC_SCALINGS:
        compute = ROPE_INIT_FUNCTIONS[kind]
        short, amplitude = compute(config.unwrapped, layer_type=layer_type)
        long = short
        if kind == "longrope":
            short_limit = parameters["original_max_position_embeddings"]
            long, _ = compute(config.unwrapped, seq_len=short_limit + 1, layer_type=layer_type)
    else:
        raise UnsupportedError(f"RoPE scaling '{kind}'")
    if divisors := getattr(config, "rope_divisors", None):  # GGUF's form of Llama 3's scaling.
        short, long = short / torch.tensor(divisors), long / torch.tensor(divisors)
    if 2 * len(short) > head_dim:
        raise LoadError(f"config.json is not valid: RoPE is wider than a head of {head_dim}")
    # Proportional RoPE gives its last pairs a frequency of zero, so they need no work.
    pairs = int(short.count_nonzero()) if kind == "proportional" else len(short)
    frequencies = torch.stack([short[:pairs], long[:pairs]])
    return Rope(
        pairs=pairs,
        distance=len(short),
        frequencies=Vector(name=None, shape=(2, pairs), transform=frequencies.mul),
        amplitude=amplitude,
        short_limit=short_limit,
        axes=_multimodal_axes(config.unwrapped, parameters, pairs),
    )


def _multimodal_axes(config: Any, parameters: dict[str, Any], pairs: int) -> Vector | None:
    """Qwen's pairs take turns between time, row and column, until the last two have their share."""
    in_gguf = getattr(config, "rope_sections", None)
    if not (usual := in_gguf or _MULTIMODAL_SECTIONS.get(config.model_type)):
        return None
    sections, axes = parameters.get("mrope_section") or usual, torch.full([pairs], TIME)
    for axis in (ROW, COLUMN):
        axes[axis : 3 * sections[axis] : 3] = axis
    return Vector(name=None, shape=(pairs,), transform=axes.mul)


def rope_kinds(config: Any) -> set[str]:
    return {each.get("rope_type", "default") for each in _all_parameters(config)}


def stretched_context(config: Any) -> int:
    """The context that YaRN or linear scaling reaches. The config's own is often left as it was."""
    lengths = [
        (each.get("original_max_position_embeddings") or config.max_position_embeddings)
        * (each.get("factor") or 1)
        if each.get("rope_type") in ("yarn", "linear")
        else 0
        for each in _all_parameters(config)
    ]
    return int(min(lengths))


def refuse_unusable_rope(config: Any) -> None:
    if "dynamic" in rope_kinds(config):
        raise LoadError(
            "RoPE scaling 'dynamic' is not supported: it changes with the length of the text, "
            "which would invalidate the KV cache"
        )
    for parameters in _all_parameters(config):
        for name in ("rope_theta", "factor"):
            value = parameters.get(name)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise LoadError(f"config.json is not valid: RoPE's {name} is {value!r}")


def _all_parameters(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
