"""Builds the blocks that most families share, under the names that most checkpoints use."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm.cache.specs import KvState, Window
from llm.errors import LoadError, UnsupportedError
from llm.layers.attention import Attention
from llm.layers.block import Block, Layer, Residual
from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.models.options import Options
from llm.models.rope import read_rope
from llm.ops.activation import Activation, ActivationKind
from llm.ops.attention import AttentionSpec
from llm.ops.moe import ExpertsSpec
from llm.ops.norm import Norm
from llm.ops.rope import Rope
from llm.weights.specs import (
    OUTPUT_MATRIX,
    Matrix,
    Part,
    Vector,
    joined,
    linear_matrix,
    linear_part,
)

_ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation '{name}'")
    return Activation(_ACTIVATIONS[name])


def deinterleaved(rows: Tensor) -> Tensor:
    """The even entries of the last dimension, then the odd ones.

    Some checkpoints put the two halves of a RoPE pair, or a gate and its up, side by side.
    """
    return torch.cat([rows[..., 0::2], rows[..., 1::2]], dim=-1)


def rows_by_head(heads: int, *widths: int) -> tuple[Tensor, ...]:
    """Splits the rows of a matrix in which every head has parts of these widths, as [head, row]."""
    return torch.split(torch.arange(heads * sum(widths)).view(heads, -1), list(widths), dim=1)


def either(usual: Matrix, other: Matrix) -> Matrix:
    """A matrix that may be stored in the layouts of both."""
    return replace(usual, layouts=usual.layouts + other.layouts)


@dataclass
class Builder:
    """A `name` is a module's path in the checkpoint, such as `layers.3.mlp`."""

    config: Options
    epsilon: float
    activation: Activation
    norm_offset: float = 0.0  # Added to every norm's stored weights.
    ropes: dict[tuple[int, str | None], Rope] = field(default_factory=dict)

    @classmethod
    def for_llama_like(cls, config: Options, norm_offset: float = 0.0) -> "Builder":
        name = getattr(config, "hidden_activation", None) or config.hidden_act
        return cls(config, config.rms_norm_eps, activation_named(name), norm_offset)

    @property
    def hidden(self) -> int:
        return int(self.config.hidden_size)

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", 0) or self.hidden // self.config.num_attention_heads

    @property
    def layer_names(self) -> list[str]:
        return [f"layers.{index}" for index in range(self.config.num_hidden_layers)]

    def layer_types(self, *known: str, default: str = "full_attention") -> list[str]:
        """Each layer's type. One that is not among the `known` ones is refused."""
        count = self.config.num_hidden_layers
        kinds = getattr(self.config, "layer_types", None) or [default] * count
        if len(kinds) != count:
            raise LoadError(f"config.json is not valid: {len(kinds)} types for {count} layers")
        if unknown := set(kinds).difference(known):
            raise UnsupportedError(f"layers of the type '{min(unknown)}'")
        return list(kinds)

    def norm_weight(self, name: str, width: int) -> Vector:
        offset = self.norm_offset
        return Vector(name=f"{name}.weight", shape=(width,), transform=lambda w: w + offset)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(self.norm_weight(name, width or self.hidden), self.epsilon)

    def rope(self, layer_type: str | None = None, head_dim: int | None = None) -> Rope:
        """Layers that ask for the same RoPE get one object, and so share their rotations."""
        layer_type = None if "rope_type" in self.config.rope_parameters else layer_type
        key = (head_dim or self.head_dim, layer_type)
        if key not in self.ropes:
            self.ropes[key] = read_rope(self.config, *key)
        return self.ropes[key]

    def window(self, layer_type: str) -> Window | None:
        size = getattr(self.config, "sliding_window", None)
        return Window(size) if size and layer_type == "sliding_attention" else None

    def attention(
        self,
        name: str,
        *,
        window: Window | None = None,
        head_norms: tuple[str, str] | None = None,
        **options: Any,
    ) -> Attention:
        """`head_norms` names the queries' and the keys'. `options` are `AttentionSpec`'s fields."""
        heads, dim = self.config.num_attention_heads, self.head_dim
        state = self.kv_state(self.config.num_key_value_heads, dim, window)
        if head_norms:
            options["query_norm"] = self.norm_weight(f"{name}.{head_norms[0]}", dim)
            options["key_norm"] = self.norm_weight(f"{name}.{head_norms[1]}", dim)
        spec = AttentionSpec(heads=heads, state=state, scale=dim**-0.5, norm_epsilon=self.epsilon)
        return Attention(
            spec=replace(spec, **options),
            input=joined(
                linear_part(f"{name}.q_proj", heads * dim, self.hidden),
                linear_part(f"{name}.k_proj", state.kv_heads * dim, self.hidden),
                linear_part(f"{name}.v_proj", state.kv_heads * dim, self.hidden),
            ),
            output=linear_matrix(f"{name}.o_proj", self.hidden, heads * dim),
        )

    def kv_state(self, kv_heads: int, head_dim: int, window: Window | None) -> KvState:
        if (heads := self.config.num_attention_heads) % kv_heads:
            raise LoadError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
        return KvState(kv_heads=kv_heads, key_dim=head_dim, value_dim=head_dim, window=window)

    def mlp(self, name: str, width: int | None = None, names: tuple[str, ...] = MLP_NAMES) -> Mlp:
        """A gated MLP. With two `names`, the first matrix holds the gates and then the ups."""
        width = width or self.config.intermediate_size
        up, down = _mlp_parts(name, names, width, self.hidden)
        return Mlp(up=joined(*up, is_gated=True), down=joined(down), activation=self.activation)

    def experts(
        self,
        name: str,
        count: int,
        active: int,
        width: int,
        names: tuple[str, ...] = MLP_NAMES,
        stacked: tuple[Part, Part] | None = None,
    ) -> ExpertsSpec:
        """Gated experts, stored one by one under `names`, or all in two tensors.

        `stacked` gives those two, for a family that is published in a layout of its own.
        """
        hidden = self.hidden
        up_parts, down_part = _mlp_parts(f"{name}.{{}}", names, width, hidden)
        layouts = [(up_parts, (down_part,))]
        if stacked:
            layouts.insert(0, ((stacked[0],), (stacked[1],)))
        else:
            part = partial(Part, may_be_transposed=True)  # Qwen3-VL's were published that way.
            ups = part(name=f"{name}.gate_up_proj", shape=(count, 2 * width, hidden))
            downs = part(name=f"{name}.down_proj", shape=(count, hidden, width))
            layouts.append(((ups,), (downs,)))
        up_layouts, down_layouts = zip(*layouts, strict=True)
        stack = partial(Matrix, count=count, active=active)
        return ExpertsSpec(
            up=stack(inputs=hidden, outputs=2 * width, layouts=up_layouts, is_gated=True),
            down=stack(inputs=width, outputs=hidden, layouts=down_layouts),
            activation=self.activation,
        )

    def router(self, name: str, count: int) -> Matrix:
        """An error in it would change which expert wins, so it is never quantized."""
        return linear_matrix(name, count, self.hidden, role="precise")

    def layer(self, name: str, mixer: Block, feed_forward: Block, scale: float = 1.0) -> Layer:
        """Llama's layer: a norm before each of two blocks."""
        return (
            Residual(norm=self.norm(f"{name}.input_layernorm"), block=mixer, scale=scale),
            Residual(
                norm=self.norm(f"{name}.post_attention_layernorm"), block=feed_forward, scale=scale
            ),
        )

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """A matrix whose rows are only looked up."""
        return replace(linear_matrix(name, rows, width, role="vocabulary"), active=0)

    def decoder(
        self,
        layers: list[Layer],
        *,
        embedding: str = "embed_tokens",
        final_norm: str = "norm",
        **options: Any,
    ) -> Decoder:
        """`options` are `Decoder`'s other fields."""
        vocab_size, is_tied = self.config.vocab_size, self.config.is_tied
        table = self.table(embedding, vocab_size, self.hidden)
        head = linear_matrix(OUTPUT_MATRIX, vocab_size, self.hidden, role="vocabulary")
        if is_tied:  # Some tools keep a tied matrix under the head's name.
            table = either(table, head)
        return Decoder(
            embedding=table,
            layers=tuple(layers),
            final_norm=self.norm(final_norm),
            head=head,
            is_tied=is_tied,
            **options,
        )


def _mlp_parts(
    name: str, names: tuple[str, ...], width: int, hidden: int
) -> tuple[tuple[Part, ...], Part]:
    *ups, down = names
    parts = tuple(linear_part(f"{name}.{up}", 2 * width // len(ups), hidden) for up in ups)
    return parts, linear_part(f"{name}.{down}", hidden, width)
