"""The decoder, written once against the ops that each back end supplies."""

from typing import Protocol, TypeVar

from llm.models.spec import Activation, ModelSpec
from llm.models.weights import Experts, Weights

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
        """Reads only the experts that the router picks."""

    def attention(self, qkv: Activations, layer: int, head_norms: Vector | None) -> Activations:
        """Applies RoPE, writes keys and values to the cache, and attends within the window."""

    def logit_rows(self, hidden: Activations) -> Activations:
        """The rows whose logits the chunks ask for."""

    def logits(self, inputs: Activations, head: Matrix, scale: float) -> Logits: ...


def forward(
    ops: Ops[Activations, Matrix, Vector, Logits], spec: ModelSpec, weights: Weights[Matrix, Vector]
) -> Logits:
    def add(
        hidden: Activations, x: Activations, matrix: Matrix, norm: Vector | None
    ) -> Activations:
        if norm is None:
            return ops.add_linear(hidden, x, matrix, spec.residual_scale)
        return ops.add_rms_norm(hidden, ops.linear(x, matrix), norm, spec.norm_epsilon)

    hidden = ops.embed(weights.embedding, spec.embedding_scale)
    for index, layer in enumerate(weights.layers):
        x = ops.rms_norm(hidden, layer.attention_norm, spec.norm_epsilon)
        x = ops.linear(x, layer.qkv)
        x = ops.attention(x, index, layer.head_norms)
        hidden = add(hidden, x, layer.attention_output, layer.attention_output_norm)

        if layer is weights.layers[-1]:  # The cache is filled; the other rows would go unused.
            hidden = ops.logit_rows(hidden)
        x = ops.rms_norm(hidden, layer.mlp_norm, spec.norm_epsilon)
        if layer.experts:
            hidden = ops.add_experts(hidden, x, layer.experts, spec.residual_scale)
        if layer.mlp:
            x = ops.gated(x, layer.mlp.gate_up, spec.activation)
            hidden = add(hidden, x, layer.mlp.down, layer.mlp_output_norm)
    x = ops.rms_norm(hidden, weights.final_norm, spec.norm_epsilon)
    return ops.logits(x, weights.head, spec.logit_scale)
