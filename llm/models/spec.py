"""A model's shape and constants, as the decoder and the back ends need them."""

from dataclasses import dataclass

import torch

from llm.models.rope import Rope


@dataclass(frozen=True)
class MlpNames:
    """Where a layer's MLP lies in the checkpoint. One `gate_up` name holds both, gate first."""

    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mlp_names: MlpNames = MlpNames()

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matmuls."""
        matmuls = self.hidden * (2 * (self.query_width + self.kv_width) + 3 * self.intermediate)
        return matmuls / (2 * self.query_width)

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.kv_width * dtype.itemsize
