"""The decoder, written once against the ops that each back end supplies."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from llm.models.spec import Activation, ModelSpec
from llm.models.weights import Experts, Layer, Weights

Activations = TypeVar("Activations")
Matrix = TypeVar("Matrix", contravariant=True)
Vector = TypeVar("Vector", contravariant=True)
Logits = TypeVar("Logits", covariant=True)


class Ops(Protocol[Activations, Matrix, Vector, Logits]):
    """One step's ops. Activations have a row for each token, chunk after chunk.

    Each `add_` op returns `hidden` plus its result, and may overwrite `hidden`.
    """

    def embed(self, table: Matrix, scale: float) -> Activations: ...

    def rms_norm(self, hidden: Activations, weight: Vector, epsilon: float) -> Activations: ...

    def linear(self, inputs: Activations, matrix: Matrix) -> Activations: ...

    def gated(
        self, inputs: Activations, gate_up: Matrix, activation: Activation
    ) -> Activations: ...

    def add_linear(
        self, hidden: Activations, inputs: Activations, matrix: Matrix, scale: float
    ) -> Activations: ...

    def add_rms_norm(
        self, hidden: Activations, inputs: Activations, weight: Vector, epsilon: float
    ) -> Activations: ...

    def add_experts(
        self, hidden: Activations, inputs: Activations, experts: Experts[Matrix], scale: float
    ) -> Activations:
        """Mixes the experts that the router picks for each token."""

    def attention(self, qkv: Activations, layer: int, head_norms: Vector | None) -> Activations:
        """Applies RoPE, writes keys and values to the cache, and attends within the window."""

    def logit_rows(self, hidden: Activations) -> Activations:
        """The rows whose logits the chunks ask for."""

    def logits(self, inputs: Activations, head: Matrix, scale: float) -> Logits: ...


def run_layer(
    ops: Ops[Activations, Matrix, Vector, Any],
    spec: ModelSpec,
    layer: Layer[Matrix, Vector],
    index: int,
    is_last: bool,
    hidden: Activations,
) -> Activations:
    def add(
        hidden: Activations, x: Activations, matrix: Matrix, norm: Vector | None
    ) -> Activations:
        if norm is None:
            return ops.add_linear(hidden, x, matrix, spec.residual_scale)
        return ops.add_rms_norm(hidden, ops.linear(x, matrix), norm, spec.norm_epsilon)

    x = ops.rms_norm(hidden, layer.attention_norm, spec.norm_epsilon)
    x = ops.linear(x, layer.qkv)
    x = ops.attention(x, index, layer.head_norms)
    hidden = add(hidden, x, layer.attention_output, layer.attention_output_norm)

    if is_last:  # The cache is filled; the other rows would go unused.
        hidden = ops.logit_rows(hidden)
    x = ops.rms_norm(hidden, layer.mlp_norm, spec.norm_epsilon)
    if layer.experts:
        hidden = ops.add_experts(hidden, x, layer.experts, spec.residual_scale)
    if layer.mlp:
        x = ops.gated(x, layer.mlp.gate_up, spec.activation)
        hidden = add(hidden, x, layer.mlp.down, layer.mlp_output_norm)
    return hidden


def forward(
    ops: Ops[Activations, Matrix, Vector, Logits],
    spec: ModelSpec,
    weights: Weights[Matrix, Vector],
    run_layer: Callable[..., Activations] = run_layer,
) -> Logits:
    """A back end may wrap `run_layer`, to compile or launch a layer at a time."""
    hidden = ops.embed(weights.embedding, spec.embedding_scale)
    for index, layer in enumerate(weights.layers):
        hidden = run_layer(ops, spec, layer, index, layer is weights.layers[-1], hidden)
    x = ops.rms_norm(hidden, weights.final_norm, spec.norm_epsilon)
    return ops.logits(x, weights.head, spec.logit_scale)
