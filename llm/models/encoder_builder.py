"""Builds what the families of encoders share."""

from dataclasses import dataclass, replace
from typing import Any

from llm.errors import LoadError, UnsupportedError
from llm.layers.block import Layer
from llm.layers.encoder import AddPositions, ApplyNorm, EncoderAttention, PostNorm
from llm.layers.mlp import Mlp
from llm.layers.pooling import Dense, Pool, PoolingNetwork
from llm.models.builder import activation_named
from llm.models.options import Options
from llm.ops.activation import Activation
from llm.ops.encoder_attention import EncoderAttentionSpec
from llm.ops.norm import LayerNorm
from llm.ops.positions import PositionSpec
from llm.weights.pooling_config import PoolingMode
from llm.weights.specs import Matrix, Vector, joined, linear_matrix, linear_part

# The heads of pretraining and of other tasks, and buffers that older checkpoints store.
_SKIPPED = (
    r"^(cls|lm_head|head|decoder|classifier)\.",
    r"pooler\.dense\.",
    r"embeddings\.(position|token_type)_ids$",
)
_TANH = Activation("tanh")


@dataclass(frozen=True, kw_only=True)
class Classifier:
    mode: PoolingMode
    stages: Layer
    output: Matrix


@dataclass(frozen=True)
class EncoderBuilder:
    """A `name` is a module's path in the checkpoint, such as `encoder.layer.3`."""

    config: Options
    epsilon: float
    norms_have_biases: bool = True

    @property
    def hidden(self) -> int:
        return int(self.config.hidden_size)

    def activation(self, name: str) -> Activation:
        return Activation("gelu") if name == "gelu" else activation_named(name)

    def norm(self, name: str) -> LayerNorm:
        weight, bias = (
            Vector(name=f"{name}.{x}", shape=(self.hidden,)) for x in ("weight", "bias")
        )
        return LayerNorm(weight, bias if self.norms_have_biases else None, self.epsilon)

    def attention(self, inputs: list[str], output: str, **options: Any) -> EncoderAttention:
        """`inputs` names the matrices of queries, keys and values, or one for all three.

        `options` are `EncoderAttentionSpec`'s other fields.
        """
        hidden, heads = self.hidden, self.config.num_attention_heads
        if hidden % heads:
            raise LoadError(f"config.json is not valid: {heads} heads cannot share {hidden} values")
        dim = hidden // heads
        return EncoderAttention(
            spec=EncoderAttentionSpec(heads=heads, head_dim=dim, scale=dim**-0.5, **options),
            input=joined(*(linear_part(x, 3 * hidden // len(inputs), hidden) for x in inputs)),
            output=linear_matrix(output, hidden, hidden),
        )

    def bert_embeddings(self, padding_token: int | None, types: int = 0) -> Layer:
        config = self.config
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise UnsupportedError(f"position_embedding_type = {kind!r}")

        def table(name: str, rows: int) -> Vector:
            return Vector(name=f"embeddings.{name}_embeddings.weight", shape=(rows, self.hidden))

        spec = PositionSpec(
            table=table("position", config.max_position_embeddings),
            types=table("token_type", types) if types else None,
            padding_token=padding_token,
        )
        return AddPositions(spec), ApplyNorm(self.norm("embeddings.LayerNorm"), in_place=True)

    def bert_layer(self, name: str, attention: EncoderAttention, attention_norm: str) -> Layer:
        width = self.config.intermediate_size
        mlp = Mlp(
            up=linear_matrix(f"{name}.intermediate.dense", width, self.hidden),
            down=linear_matrix(f"{name}.output.dense", self.hidden, width),
            activation=self.activation(self.config.hidden_act),
        )
        return (
            PostNorm(attention, self.norm(f"{name}.{attention_norm}")),
            PostNorm(mlp, self.norm(f"{name}.output.LayerNorm")),
        )

    def head_matrix(self, name: str, outputs: int) -> Matrix:
        """It is used once for each input, so quantizing it would save nothing."""
        return linear_matrix(name, outputs, self.hidden, role="precise")

    def tanh_classifier(self, dense: str, output: str) -> Classifier:
        stages = (Dense(self.head_matrix(dense, self.hidden), _TANH),)
        return Classifier(mode="cls", stages=stages, output=self.head_matrix(output, 1))

    def network(
        self,
        embedding: str,
        layers: list[Layer],
        head: PoolingMode | Classifier,
        final_stages: Layer = (),
    ) -> PoolingNetwork:
        """The last of the layers must be attention and then an MLP."""
        classifier = head if isinstance(head, Classifier) else None
        pool = Pool(head.mode if isinstance(head, Classifier) else head)
        attention, mlp = layers[-1]
        # Where one row is picked, the others are not needed after the last attention.
        if pool.mode in ("cls", "lasttoken"):
            last: Layer = (attention, pool, mlp, *final_stages)
        else:
            last = (attention, mlp, *final_stages, pool)
        table = linear_matrix(embedding, self.config.vocab_size, self.hidden, role="vocabulary")
        return PoolingNetwork(
            embedding=replace(table, active=0),
            layers=(*layers[:-1], last, classifier.stages if classifier else ()),
            classifier=classifier.output if classifier else None,
            skipped=_SKIPPED,
        )
