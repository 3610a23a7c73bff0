"""Builds the blocks that most vision towers share, and reads their processors' settings."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.errors import LoadError, UnsupportedError
from llm.layers.block import Layer
from llm.layers.encoder import PreNorm
from llm.layers.mlp import Mlp
from llm.layers.tower import Patches, Patching, PositionTable
from llm.media import COLUMN, ROW, Positions
from llm.models.encoder_builder import EncoderBuilder
from llm.models.options import Options
from llm.ops.norm import LayerNorm, Norm
from llm.ops.rope import Rope
from llm.step import Floats
from llm.weights.specs import Matrix, Part, Vector, linear_matrix, linear_part

CHANNELS = 3
# A processor only resizes and cuts. Its tiles stay bytes, a quarter of the size of its floats.
KEEP_BYTES = {"do_rescale": False, "do_normalize": False}


class TowerBuilder:
    """A `name` is a module's path in the checkpoint, without any `model.` before it."""

    def __init__(self, whole: Any, text: Any, processor: dict[str, Any], tokenizer: Any) -> None:
        self.whole, self.text = whole, text
        self.config = Options(whole.vision_config, is_tied=False)
        self.hidden = int(self.config.hidden_size)
        shared = EncoderBuilder(self.config, epsilon=0)
        self.attention, self.activation = shared.attention, shared.activation
        self._processor = processor
        self._tokenizer = tokenizer

    def processor(self, kind: Any) -> Any:
        """`kind` is one of transformers' image processors."""
        return kind.from_dict(self._processor)

    def token(self, token_id: int) -> str:
        if token_id not in (added := self._tokenizer.added_tokens_decoder):
            raise LoadError(f"the tokenizer lacks the image token with the id {token_id}")
        return str(added[token_id].content)

    def patching(self, processor: Any, merged: int) -> Patching:
        factor = processor.rescale_factor if processor.do_rescale else 1
        means, deviations = np.zeros(CHANNELS), np.ones(CHANNELS)
        if processor.do_normalize:
            means, deviations = means + processor.image_mean, deviations * processor.image_std
        return Patching(
            size=self.config.patch_size,
            merged=merged,
            scales=tuple(factor / deviations),
            offsets=tuple(-means / deviations),
        )

    def patch_embedding(self, name: str) -> Matrix:
        """A convolution whose stride is its size."""
        size = self.config.patch_size
        shape = (self.hidden, CHANNELS, size, size)
        part = replace(linear_part(name, 0, 0), shape=shape, view=lambda w: w.flatten(1))
        return viewed(part, self.hidden, CHANNELS * size * size)

    def square_positions(self, name: str, tile_side: int) -> PositionTable:
        """A row for each patch of a square tile."""
        side = self.config.image_size // self.config.patch_size
        if tile_side // self.config.patch_size != side:
            raise LoadError(f"the processor's tiles of {tile_side} pixels do not fit the tower")

        def taps(patches: Patches) -> tuple[Positions, Floats]:
            indices = patches.coordinates @ np.array([[side], [1]], np.int32)
            return indices, np.ones(indices.shape, np.float32)

        table = Vector(name=f"{name}.weight", shape=(side * side, self.hidden))
        return PositionTable(table, taps)

    def layer_norm(self, name: str, epsilon: float, width: int | None = None) -> LayerNorm:
        shape = (width or self.hidden,)
        weight, bias = (Vector(name=f"{name}.{each}", shape=shape) for each in ("weight", "bias"))
        return LayerNorm(weight, bias, epsilon)

    def rms_norm(self, name: str, epsilon: float) -> Norm:
        return Norm(Vector(name=f"{name}.weight", shape=(self.hidden,)), epsilon)

    def rope_frequencies(self, pairs: int) -> Tensor:
        parameters = self.config.rope_parameters
        if parameters["rope_type"] != "axial":
            raise UnsupportedError(f"a tower with the RoPE '{parameters['rope_type']}'")
        frequencies: Tensor = 1 / parameters["rope_theta"] ** (torch.arange(pairs) / pairs)
        return frequencies

    def mlp(self, up: str, down: str) -> Mlp:
        width = self.config.intermediate_size
        return Mlp(
            up=linear_matrix(up, width, self.hidden),
            down=linear_matrix(down, self.hidden, width),
            activation=self.activation(self.config.hidden_act),
        )

    def siglip_layers(self, root: str) -> tuple[Layer, ...]:
        epsilon = self.config.layer_norm_eps
        layers: list[Layer] = []
        for index in range(self.config.num_hidden_layers):
            name = f"{root}.encoder.layers.{index}"
            inputs = [f"{name}.self_attn.{each}_proj" for each in "qkv"]
            attention = self.attention(inputs, f"{name}.self_attn.out_proj")
            mlp = self.mlp(f"{name}.mlp.fc1", f"{name}.mlp.fc2")
            first, second = (self.layer_norm(f"{name}.layer_norm{x}", epsilon) for x in (1, 2))
            layers.append((PreNorm(first, attention), PreNorm(second, mlp)))
        return tuple(layers)


def viewed(part: Part, outputs: int, inputs: int) -> Matrix:
    """A matrix that a part's `view` gives."""
    return Matrix(inputs=inputs, outputs=outputs, layouts=((part,),))


def axial_rope(first: Tensor, second: Tensor, axes: tuple[int, int] = (ROW, COLUMN)) -> Rope:
    """Turns a head's first pairs by one of a patch's coordinates, and the rest by the other."""
    frequencies = torch.cat([first, second])
    by_pair = torch.tensor([axes[0]] * len(first) + [axes[1]] * len(second))
    pairs = len(frequencies)
    return Rope(
        pairs=pairs,
        distance=pairs,
        frequencies=Vector(name=None, shape=(2, pairs), transform=frequencies.mul),
        axes=Vector(name=None, shape=(pairs,), transform=by_pair.mul),
    )
