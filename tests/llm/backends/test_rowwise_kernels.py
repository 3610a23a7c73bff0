"""The kernels that treat each row alone, on every build, against their definitions."""

import pytest
import torch

from llm.ops.activation import SIGMOID, SILU, Activation, gate, rescale
from llm.ops.norm import Norm, rms_norm
from llm.ops.rope import rotation
from llm.ops.rows import embed, logit_rows, split
from llm.step import Chunk
from tests.support.kernels import BUILDS
from tests.support.ops import (
    Kernels,
    assert_close,
    by_definition,
    randn,
    random_matrix,
    random_rope,
    vector,
)

pytestmark = pytest.mark.parametrize("build", BUILDS)


@pytest.mark.parametrize("in_tiles", [False, True])
def test_norms(build, in_tiles):
    kernels = Kernels(build)
    for width, group in [(2, None), (70, None), (70, 14), (1024, 256)]:
        # The first row is so small that epsilon counts.
        x = randn(13, width) * 2.0 ** torch.arange(-10, 16, 2)[:, None]
        norm = Norm(vector(torch.randn(width)), 1e-5, group)
        for onto in (None, randn(13, width)):
            rounding = kernels.rounding if in_tiles or onto is None else 0
            args = (rms_norm, x, norm, onto)
            assert_close(kernels.run(*args, in_tiles=in_tiles), by_definition(*args), rounding)


@pytest.mark.parametrize("in_tiles", [False, True])
def test_gates(build, in_tiles):
    kernels = Kernels(build)
    for activation in (SIGMOID, SILU, Activation("gelu_tanh")):
        for width in (70, 1):
            args = (gate, randn(13, 70), randn(13, width, spread=3), activation)
            actual = kernels.run(*args, in_tiles=in_tiles)
            assert_close(actual, by_definition(*args), kernels.rounding)


@pytest.mark.parametrize("kind", ["sigmoid", "silu", "gelu_tanh", "relu2", "gelu", "tanh"])
def test_activations_saturate_without_overflow(build, kind):
    sizes = torch.tensor([[0, 1e-3, 1, 5, 20, 87, 89, 200, 1e4, 1e15]])
    args = (gate, torch.ones(2, 10), torch.cat([sizes, -sizes]), Activation(kind))
    kernels = Kernels(build)
    torch.testing.assert_close(
        kernels.run(*args), by_definition(*args), rtol=kernels.rounding + 2e-6, atol=1e-6
    )


def test_columns_are_read_from_any_offset(build):
    def gate_by_neighbours(context, x):
        _, values, gates = split(context, x, 3, 22, 22)
        return gate(context, values, gates, SILU)

    kernels, args = Kernels(build), (gate_by_neighbours, randn(13, 47))
    assert_close(kernels.run(*args), by_definition(*args), kernels.rounding)


def test_rescale(build):
    args = (rescale, torch.randn(13, 70), vector(torch.tensor([0.3])))
    assert torch.equal(Kernels(build).run(*args), by_definition(*args))


def test_embedding_reads_each_chunks_tokens(build):
    kernels, table = Kernels(build), random_matrix(301, 70)
    chunks, tokens = [Chunk(2, 40, 3, 0, True), Chunk(0, 0, 2, 0, True)], [300, 0, 31, 32, 17]
    kernels.slots.tokens[2, 40:43], kernels.slots.tokens[0, :2] = tokens[:3], tokens[3:]
    expected = by_definition(embed, table, 1.7, chunks=chunks, tokens=torch.tensor(tokens))
    assert torch.equal(kernels.run(embed, table, 1.7, chunks=chunks), expected)


def test_only_the_rows_that_need_logits_are_kept(build):
    chunks = [Chunk(0, 0, 5, 2, True), Chunk(1, 9, 4, 0, True), Chunk(2, 3, 1, 1, False)]
    x = torch.randn(10, 70)
    assert torch.equal(Kernels(build).run(logit_rows, x, chunks=chunks), x[[3, 4, 9]])


def test_rotation_far_into_short_and_long_texts(build):
    chunks = [Chunk(0, 0, 3, 0, True), Chunk(1, 1_000_000, 3, 0, True, is_long=True)]
    args = (rotation, random_rope(7, amplitude=1.2))
    assert_close(Kernels(build).run(*args, chunks=chunks), by_definition(*args, chunks=chunks))
