"""Reads a checkpoint into the form that a back end keeps its weights in."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from tqdm import tqdm

from llm.models.checkpoint import Checkpoint
from llm.models.spec import ModelSpec

Matrix = TypeVar("Matrix", covariant=True)
Vector = TypeVar("Vector", covariant=True)


class Linear(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


class WeightStore(Protocol[Matrix, Vector]):
    """Copies what it is given, so that the checkpoint's mapping can be released."""

    def matrix(self, linear: Linear) -> Matrix: ...

    def gated_matrix(self, gate_then_up: Linear) -> Matrix: ...

    def vector(self, values: torch.Tensor) -> Vector: ...


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    attention_output: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights(Generic[Matrix, Vector]):
    embedding: Matrix
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix


def load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, store: WeightStore[Matrix, Vector]
) -> Weights[Matrix, Vector]:
    def norm(name: str) -> Vector:
        return store.vector(checkpoint.tensor(f"{name}.weight", spec.hidden))

    def linear(prefix: str, outputs: dict[str, int], inputs: int = spec.hidden) -> Linear:
        """The named projections, stacked into one."""
        names = {prefix + name: count for name, count in outputs.items()}
        weights = [checkpoint.tensor(f"{name}.weight", n, inputs) for name, n in names.items()]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if not any(f"{name}.bias" in checkpoint for name in names):
            return Linear(weight)
        biases = [checkpoint.tensor(f"{name}.bias", n) for name, n in names.items()]
        return Linear(weight, torch.cat(biases))

    def layer(index: int) -> Layer[Matrix, Vector]:
        prefix, mlp = f"model.layers.{index}.", spec.mlp_names
        attention = f"{prefix}self_attn."
        qkv = {"q_proj": spec.query_width, "k_proj": spec.kv_width, "v_proj": spec.kv_width}
        gate_up = dict.fromkeys(mlp.gate_up, 2 * spec.intermediate // len(mlp.gate_up))
        return Layer(
            norm(f"{prefix}input_layernorm"),
            store.matrix(linear(attention, qkv)),
            store.matrix(linear(attention, {"o_proj": spec.hidden}, spec.query_width)),
            norm(f"{prefix}post_attention_layernorm"),
            store.gated_matrix(linear(prefix, gate_up)),
            store.matrix(linear(prefix, {mlp.down: spec.hidden}, spec.intermediate)),
        )

    embedding = head = store.matrix(linear("model.", {"embed_tokens": spec.vocab_size}))
    with tqdm(range(spec.layers), desc="Loading weights", unit="layer", mininterval=0.5) as indexes:
        layers = [layer(index) for index in indexes]
    if not spec.tied_embeddings:
        head = store.matrix(linear("", {"lm_head": spec.vocab_size}))
    return Weights(embedding, layers, norm("model.norm"), head)
