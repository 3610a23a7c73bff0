"""Rotary position embeddings."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llm.errors import LoadError

_STATIC_SCALINGS = ("linear", "llama3", "yarn", "longrope")


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the first `width` dimensions of a head."""

    frequencies: torch.Tensor
    amplitude: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, positions: int) -> torch.Tensor:
        """[positions, width]: the cosines, then the sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


NO_ROPE = Rope(torch.zeros(0))


def rope_kinds(config: Any) -> set[str]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return {each.get("rope_type", "default") for each in by_layer_type or [parameters]}


def refuse_dynamic_rope(config: Any) -> None:
    if "dynamic" in rope_kinds(config):
        raise LoadError(
            "RoPE scaling 'dynamic' is not supported: it changes with the length of the text, "
            "which would invalidate the KV cache"
        )


def read_rope(config: Any, head_dim: int, context: int, layer_type: str | None = None) -> Rope:
    """LongRoPE's factors are chosen here, once, for the longest context that will be served."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        width = int(head_dim * parameters.get("partial_rotary_factor", 1))
        return Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width))
    if kind not in _STATIC_SCALINGS:
        raise LoadError(f"RoPE scaling '{kind}' is not supported")
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config, seq_len=context, layer_type=layer_type))
