"""The decoder, written once against the ops that each back end supplies."""

from typing import Protocol, TypeVar

from llm.models.spec import ModelSpec
from llm.models.weights import Weights

Activations = TypeVar("Activations")
Matrix = TypeVar("Matrix", contravariant=True)
Vector = TypeVar("Vector", contravariant=True)
Logits = TypeVar("Logits", covariant=True)


class Ops(Protocol[Activations, Matrix, Vector, Logits]):
    """One step's ops. Activations have a row for each token, chunk after chunk."""

    def embed(self, table: Matrix, scale: float) -> Activations: ...

    def rms_norm(self, hidden: Activations, weight: Vector, epsilon: float) -> Activations: ...

    def linear(self, inputs: Activations, matrix: Matrix) -> Activations: ...

    def swiglu(self, inputs: Activations, gate_up: Matrix) -> Activations: ...

    def add_linear(
        self, hidden: Activations, inputs: Activations, matrix: Matrix, scale: float
    ) -> Activations:
        """hidden + scale * linear(inputs). May overwrite `hidden`."""

    def attention(self, qkv: Activations, layer: int, scale: float) -> Activations:
        """Applies RoPE, writes keys and values to the cache, and attends to all it holds."""

    def sampled_rows(self, hidden: Activations) -> Activations:
        """The last row of each chunk that samples."""

    def logits(self, inputs: Activations, head: Matrix, scale: float) -> Logits: ...


def forward(
    ops: Ops[Activations, Matrix, Vector, Logits], spec: ModelSpec, weights: Weights[Matrix, Vector]
) -> Logits:
    hidden = ops.embed(weights.embedding, spec.embedding_scale)
    for index, layer in enumerate(weights.layers):
        x = ops.rms_norm(hidden, layer.attention_norm, spec.norm_epsilon)
        x = ops.linear(x, layer.qkv)
        x = ops.attention(x, index, spec.attention_scale)
        hidden = ops.add_linear(hidden, x, layer.attention_output, spec.residual_scale)

        x = ops.rms_norm(hidden, layer.mlp_norm, spec.norm_epsilon)
        x = ops.swiglu(x, layer.gate_up)
        hidden = ops.add_linear(hidden, x, layer.down, spec.residual_scale)
    x = ops.rms_norm(ops.sampled_rows(hidden), weights.final_norm, spec.norm_epsilon)
    return ops.logits(x, weights.head, spec.logit_scale)
