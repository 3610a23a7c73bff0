"""Reads a checkpoint into the form that a back end keeps its weights in."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import torch

from llm.models.spec import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from llm.progress import with_progress
from llm.weights.checkpoint import Checkpoint

Matrix = TypeVar("Matrix", covariant=True)
Vector = TypeVar("Vector", covariant=True)

# A model that also sees images keeps its text model under another name.
_ROOTS = ("model.", "language_model.model.", "model.language_model.")


Role = Literal["plain", "gated", "router", "vocabulary"]


class Linear(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


class WeightStore(Protocol[Matrix, Vector]):
    """Copies what it is given, so that the checkpoint's mapping can be released."""

    def matrix(self, linears: Iterable[Linear], count: int = 1, role: Role = "plain") -> Matrix:
        """Stacks `count` linears of one shape. A gated one has its gates, then its ups."""

    def vector(self, values: torch.Tensor) -> Vector: ...


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    spec: ExpertsSpec
    router: Matrix
    stack: Mlp[Matrix]


@dataclass(frozen=True, kw_only=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    head_norms: Vector | None  # The queries', then the keys'.
    attention_output: Matrix
    attention_output_norm: Vector | None
    mlp_norm: Vector
    mlp: Mlp[Matrix] | None
    experts: Experts[Matrix] | None
    mlp_output_norm: Vector | None


@dataclass(frozen=True)
class Weights(Generic[Matrix, Vector]):
    embedding: Matrix
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix


class WeightReader(Generic[Matrix, Vector]):
    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, store: WeightStore[Matrix, Vector]
    ) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._store = store

    def read(self) -> Weights[Matrix, Vector]:
        spec = self._spec
        root = next((r for r in _ROOTS if f"{r}norm.weight" in self._checkpoint), _ROOTS[0])
        embedding = head = self._matrix(
            root, {"embed_tokens": spec.vocab_size}, spec.hidden, "vocabulary"
        )
        specs = with_progress(spec.layers, "Loading weights", "layer")
        layers = [self._layer(f"{root}layers.{i}.", layer) for i, layer in enumerate(specs)]
        if not spec.tied_embeddings:
            outside = root.removesuffix("model.") if root.endswith(".model.") else ""
            head = self._matrix(outside, {"lm_head": spec.vocab_size}, spec.hidden, "vocabulary")
        return Weights(embedding, layers, self._norm(f"{root}norm"), head)

    def _layer(self, prefix: str, layer: LayerSpec) -> Layer[Matrix, Vector]:
        spec, attention = self._spec, f"{prefix}self_attn."
        qkv = {"q_proj": spec.query_width, "k_proj": spec.kv_width, "v_proj": spec.kv_width}
        if spec.fused_qkv:
            qkv = {"qkv_proj": sum(qkv.values())}
        head_norms = attention_output_norm = mlp_output_norm = None
        if spec.has_head_norms:
            head_norms = self._norm(f"{attention}q_norm", f"{attention}k_norm", width=spec.head_dim)
        mlp_norm = self._norm(f"{prefix}post_attention_layernorm")
        if spec.has_output_norms:
            attention_output_norm = mlp_norm
            mlp_norm = self._norm(f"{prefix}pre_feedforward_layernorm")
            mlp_output_norm = self._norm(f"{prefix}post_feedforward_layernorm")
        return Layer(
            attention_norm=self._norm(f"{prefix}input_layernorm"),
            qkv=self._matrix(attention, qkv, spec.hidden),
            head_norms=head_norms,
            attention_output=self._matrix(attention, {"o_proj": spec.hidden}, spec.query_width),
            attention_output_norm=attention_output_norm,
            mlp_norm=mlp_norm,
            mlp=self._mlp(prefix, layer.mlp) if layer.mlp else None,
            experts=self._experts(prefix, layer.experts) if layer.experts else None,
            mlp_output_norm=mlp_output_norm,
        )

    def _experts(self, prefix: str, experts: ExpertsSpec) -> Experts[Matrix]:
        router = self._matrix(prefix, {experts.router: experts.count}, self._spec.hidden, "router")
        return Experts(experts, router, self._mlp(prefix, experts.mlp, experts.count))

    def _mlp(self, prefix: str, mlp: MlpSpec, experts: int = 0) -> Mlp[Matrix]:
        hidden, count = self._spec.hidden, max(1, experts)
        gate_up = dict.fromkeys(mlp.gate_up, 2 * mlp.width // len(mlp.gate_up))
        return Mlp(
            self._store.matrix(self._stack(prefix, gate_up, hidden, experts), count, "gated"),
            self._store.matrix(self._stack(prefix, {mlp.down: hidden}, mlp.width, experts), count),
        )

    def _stack(
        self, prefix: str, outputs: dict[str, int], inputs: int, experts: int
    ) -> Iterator[Linear]:
        name, width = next(iter(outputs.items()))
        if experts and "{}" not in name:
            stacked = self._checkpoint.tensor(f"{prefix}{name}.weight", experts, width, inputs)
            yield from map(Linear, stacked)
            return
        for expert in range(max(1, experts)):
            yield self._linear(prefix, {n.format(expert): w for n, w in outputs.items()}, inputs)

    def _matrix(
        self, prefix: str, outputs: dict[str, int], inputs: int, role: Role = "plain"
    ) -> Matrix:
        return self._store.matrix([self._linear(prefix, outputs, inputs)], role=role)

    def _linear(self, prefix: str, outputs: dict[str, int], inputs: int) -> Linear:
        """The named projections, joined into one."""
        checkpoint = self._checkpoint
        names = {prefix + name: count for name, count in outputs.items()}
        weights = [checkpoint.tensor(f"{name}.weight", n, inputs) for name, n in names.items()]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if not any(f"{name}.bias" in checkpoint for name in names):
            return Linear(weight)
        biases = [checkpoint.tensor(f"{name}.bias", n) for name, n in names.items()]
        return Linear(weight, torch.cat(biases))

    def _norm(self, *names: str, width: int | None = None) -> Vector:
        stored = [self._checkpoint.tensor(f"{n}.weight", width or self._spec.hidden) for n in names]
        return self._store.vector(torch.cat(stored).float() + self._spec.norm_offset)
