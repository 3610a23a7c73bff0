"""The kernels of encoders, on every build, against their definitions."""

from itertools import accumulate, pairwise
from typing import get_args

import pytest
import torch

from llm.ops.activation import Activation, gate
from llm.ops.encoder_attention import EncoderAttentionSpec, encoder_attention
from llm.ops.norm import LayerNorm, layer_norm
from llm.ops.pooling import pool
from llm.ops.positions import PositionSpec, add_positions
from llm.step import Chunk
from llm.weights.pooling_config import PoolingMode
from tests.support.kernels import BUILDS
from tests.support.ops import (
    Kernels,
    assert_close,
    by_definition,
    randn,
    random_rope,
    row_errors,
    vector,
    whole_texts,
)

pytestmark = pytest.mark.parametrize("build", BUILDS)

LONGEST = 600
# Each makes the options of a spec, for two heads.
ATTENTIONS = {
    "plain": lambda: {"head_dim": 32},
    "odd": lambda: {"head_dim": 14},
    "widest": lambda: {"head_dim": 256},
    "rope": lambda: {"head_dim": 72, "rope": random_rope(36)},
    "window": lambda: {"head_dim": 32, "radius": 64},
    "narrow window": lambda: {"head_dim": 14, "radius": 1},
    "bias": lambda: {"head_dim": 14, "distance_bias": vector(randn(2, 2 * LONGEST - 1))},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_stays_within_each_input(build, name):
    options = ATTENTIONS[name]()
    spec = EncoderAttentionSpec(heads=2, scale=options["head_dim"] ** -0.5, **options)
    for lengths in ([1, LONGEST, 33], [257, 2, 256]):
        inputs, chunks = (
            [randn(sum(lengths), 2 * spec.head_dim) for _ in "qkv"],
            whole_texts(lengths),
        )
        together = Kernels(build, threads=2).run(encoder_attention, spec, *inputs, chunks=chunks)
        expected = by_definition(encoder_attention, spec, *inputs, chunks=chunks)
        assert row_errors(together, expected).max() < 0.015
        for start, end in pairwise(accumulate(lengths, initial=0)):
            alone = Kernels(build).run(encoder_attention, spec, *(x[start:end] for x in inputs))
            assert torch.equal(alone, together[start:end])


@pytest.mark.parametrize("in_place", [False, True])
def test_layer_norm(build, in_place):
    kernels = Kernels(build)
    for width, has_bias in [(6, True), (70, False), (384, True)]:
        # The first row is so small that epsilon counts, and no row's mean is near zero.
        x = (randn(13, width) + 3) * 2.0 ** torch.arange(-10, 16, 2)[:, None]
        bias = vector(torch.randn(width)) if has_bias else None
        args = (layer_norm, x, LayerNorm(vector(torch.randn(width)), bias, 1e-5), in_place)
        assert_close(kernels.run(*args), by_definition(*args), 0 if in_place else kernels.rounding)


def test_gelu_is_exact_everywhere(build):
    x = torch.linspace(-12, 12, 4800).view(48, 100)
    kernels, exact = Kernels(build), torch.nn.functional.gelu(x.double()).float()
    found = kernels.run(gate, torch.ones_like(x), x, Activation("gelu"))
    torch.testing.assert_close(found, exact, rtol=kernels.rounding + 2e-7, atol=1e-6)


@pytest.mark.parametrize("mode", get_args(PoolingMode))
def test_pooling(build, mode):
    chunks = [Chunk(slot, 0, length, 1, True) for slot, length in enumerate([5, 1, 40])]
    args = (pool, randn(46, 70), mode)
    assert_close(Kernels(build).run(*args, chunks=chunks), by_definition(*args, chunks=chunks))


@pytest.mark.parametrize("padding_token", [None, 1])
def test_positions_and_types(build, padding_token):
    kernels, chunks = Kernels(build), [Chunk(2, 0, 5, 1, True), Chunk(0, 0, 3, 1, True)]
    slots, tokens = kernels.slots, [0, 9, 1, 9, 2, 0, 9, 2]
    slots.tokens[2, :5], slots.tokens[0, :3], slots.second_starts[2] = tokens[:5], tokens[5:], 3
    tables = {"table": vector(randn(8, 70)), "types": vector(randn(2, 70))}
    args = (add_positions, randn(8, 70), PositionSpec(**tables, padding_token=padding_token))
    inputs = {"tokens": torch.tensor(tokens), "second_starts": slots.second_starts}
    expected = by_definition(*args, chunks=chunks, **inputs)
    assert torch.equal(kernels.run(*args, chunks=chunks), expected)
