"""MPNet: RoBERTa with a bias for each head and each distance between two tokens."""

import math

import torch
from torch import Tensor

from llm.layers.pooling import PoolingNetwork
from llm.models.encoder_builder import EncoderBuilder
from llm.models.options import Options
from llm.models.registry import encoder_family
from llm.weights.pooling_config import PoolingMode
from llm.weights.specs import Vector

# transformers' classes use these, whatever the config says.
_PADDING_TOKEN = 1
_BUCKETS = 32
# Each direction has half of the buckets. Distances below the first number have one each, and the
# other buckets grow geometrically up to the second.
_EXACT_DISTANCES, _FAR_DISTANCE = 8, 128


@encoder_family("mpnet")
def mpnet(config: Options, mode: PoolingMode | None) -> PoolingNetwork:
    build, longest = EncoderBuilder(config, config.layer_norm_eps), config.max_position_embeddings
    bias = Vector(
        name="encoder.relative_attention_bias.weight",
        shape=(_BUCKETS, config.num_attention_heads),
        transform=lambda stored: stored[_buckets(torch.arange(1 - longest, longest))].T,
    )
    layers = [build.bert_embeddings(_PADDING_TOKEN)]
    for index in range(config.num_hidden_layers):
        name = f"encoder.layer.{index}"
        inputs = [f"{name}.attention.attn.{each}" for each in "qkv"]
        attention = build.attention(inputs, f"{name}.attention.attn.o", distance_bias=bias)
        layers.append(build.bert_layer(name, attention, "attention.LayerNorm"))
    classifier = build.tanh_classifier("classifier.dense", "classifier.out_proj")
    return build.network("embeddings.word_embeddings", layers, mode or classifier)


def _buckets(distances: Tensor) -> Tensor:
    """A distance is positive for a key after its query."""
    sizes, half = distances.abs(), _BUCKETS // 2
    ratios = sizes.clamp(min=_EXACT_DISTANCES) / _EXACT_DISTANCES
    steps = ratios.log() / math.log(_FAR_DISTANCE / _EXACT_DISTANCES) * (half - _EXACT_DISTANCES)
    buckets = (sizes.clamp(max=_EXACT_DISTANCES) + steps.long()).clamp(max=half - 1)
    return buckets.where(distances <= 0, buckets + half)
