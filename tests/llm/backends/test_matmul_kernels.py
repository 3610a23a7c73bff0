"""The bf16 matmuls of every build, against their definitions in float32 on the same inputs."""

import pytest
import torch

from llm.ops.activation import IDENTITY, SIGMOID, SILU, Activation
from llm.ops.linear import activated_linear, head_linear, linear, logits
from tests.support.kernels import BUILDS
from tests.support.ops import Kernels, assert_close, by_definition, randn, random_matrix

pytestmark = pytest.mark.parametrize("build", BUILDS)

ACTIVATIONS = [IDENTITY, SIGMOID, SILU, Activation("gelu_tanh"), Activation("relu2")]
CLAMPED_SWIGLU = Activation("silu", slope=1.702, limit=1.5, up_offset=1)


def test_every_number_of_rows_in_a_tile(build):
    kernels, matrix = Kernels(build), random_matrix(37, 70, has_bias=True)
    x = randn(35, 70)
    together = kernels.run(linear, x, matrix)
    assert_close(together, by_definition(linear, x, matrix))
    for rows in range(1, len(x)):
        assert torch.equal(kernels.run(linear, x[-rows:], matrix), together[-rows:])


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("threads", "inputs"), [(1, 1024), (2, 1410), (7, 2048)])
def test_blocks_of_rows_and_slices_of_the_depth_change_no_bit(build, bits, threads, inputs):
    """For few rows, 4-bit weights are not unpacked, and seven threads share a panel's slices."""
    kernels, x = Kernels(build, bits=bits, threads=threads), randn(550, inputs)
    matrix = random_matrix(230, inputs, has_bias=True)
    together = kernels.run(linear, x, matrix)
    for first, end in (0, 1), (285, 290), (530, 550):
        assert torch.equal(kernels.run(linear, x[first:end], matrix), together[first:end])
    assert kernels.has_split_work == (threads == 7)


# The last has several slices of the depth.
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 2), (5, 64, 32), (13, 33, 34), (131, 45, 2050)]
)
def test_a_scaled_product_is_stored_or_added(build, rows, outputs, inputs):
    kernels, x = Kernels(build), randn(rows, inputs)
    for has_bias in (False, True):
        matrix = random_matrix(outputs, inputs, has_bias=has_bias)
        for onto in (None, torch.randn(rows, outputs)):
            args = (linear, x, matrix, onto, 0.3)
            assert_close(kernels.run(*args), by_definition(*args))


def test_a_product_is_added_to_a_norms_result(build):
    args = (linear, randn(7, 70), random_matrix(38, 70), randn(7, 38))
    assert_close(Kernels(build).run(*args, in_tiles=True), by_definition(*args))


@pytest.mark.parametrize("is_gated", [False, True])
def test_activations(build, is_gated):
    kernels, x = Kernels(build), randn(15, 70, spread=2)
    matrix = random_matrix(2 * 45, 70, has_bias=True, is_gated=is_gated)
    for activation in [*ACTIVATIONS, CLAMPED_SWIGLU] if is_gated else ACTIVATIONS:
        args = (activated_linear, x, matrix, activation)
        assert_close(kernels.run(*args), by_definition(*args), kernels.rounding)


def test_a_nan_passes_the_clamps_and_stays_in_its_row(build):
    x, matrix = randn(5, 70), random_matrix(2 * 45, 70, is_gated=True)
    x[2, 69] = torch.nan
    result = Kernels(build).run(activated_linear, x, matrix, CLAMPED_SWIGLU)
    assert result.isnan().sum(dim=1).tolist() == [0, 0, 45, 0, 0]


@pytest.mark.parametrize("soft_cap", [None, 2.0, 30.0])
def test_logits(build, soft_cap):
    args = (logits, randn(9, 70, spread=10), random_matrix(301, 70, has_bias=True), 0.5, soft_cap)
    assert_close(Kernels(build, vocab_size=301).run(*args), by_definition(*args))


@pytest.mark.parametrize(
    ("outputs", "inputs", "passed"), [(22, 14, 6), (512, 128, 64), (128, 512, 0)]
)
def test_each_head_has_its_own_matrix(build, outputs, inputs, passed):
    kernels, stack = Kernels(build), random_matrix(outputs, inputs, count=3)
    args = (head_linear, randn(14, 3 * (passed + inputs)), stack, passed)
    for in_tiles in (False, True):
        assert_close(kernels.run(*args, in_tiles=in_tiles), by_definition(*args))
