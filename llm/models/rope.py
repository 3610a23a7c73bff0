"""Rotary position embeddings."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llm.errors import LoadError

# These never change with the length of the sequence, so cached keys stay valid.
_STATIC_SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: torch.Tensor
    amplitude: float = 1.0

    def table(self, positions: int) -> torch.Tensor:
        """[positions, head_dim]: the cosines, then the sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


def read_rope(config: Any, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise LoadError("RoPE on part of a head is not supported")
    if kind == "default":
        return Rope(1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim))
    if kind not in _STATIC_SCALINGS:
        raise LoadError(f"RoPE scaling '{kind}' is not supported")
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config))
