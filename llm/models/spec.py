"""A model's shape and constants, as the decoder and the back ends need them."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from llm.models.rope import Rope

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """Where an MLP lies in a checkpoint's layer. One `gate_up` name holds both, gate first."""

    width: int
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Each expert's names have `{}` for its number, unless one tensor stacks them all."""

    count: int
    active: int
    mlp: MlpSpec
    router: str
    normalized: bool = True  # The active experts' weights sum to 1.


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    rope: Rope
    window: int | None = None  # How many tokens each one sees, itself included.
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_epsilon: float
    tied_embeddings: bool
    activation: Activation
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    fused_qkv: bool = False
    has_head_norms: bool = False  # On each query and key head, before RoPE.
    has_output_norms: bool = False  # On the attention's and the MLP's output.
    norm_offset: float = 0.0  # Added to every norm's stored weights.

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def rope_tables(self, positions: int) -> dict[Rope, Tensor]:
        return {rope: rope.table(positions) for rope in {layer.rope for layer in self.layers}}

    @property
    def mlp_widths(self) -> set[int]:
        mlps = [layer.mlp for layer in self.layers if layer.mlp]
        mlps += [layer.experts.mlp for layer in self.layers if layer.experts]
        return {mlp.width for mlp in mlps}

    def active_weights(self, layer: LayerSpec) -> int:
        """How many of the layer's weights one token is multiplied by."""
        mlp, experts = layer.mlp, layer.experts
        width = (mlp.width if mlp else 0) + (experts.active * experts.mlp.width if experts else 0)
        return self.hidden * (2 * (self.query_width + self.kv_width) + 3 * width)

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matmuls."""
        return self.active_weights(self.layers[-1]) / (2 * self.query_width)
