"""The quantized kernels against dequantized matmuls, and those weights against the originals."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from llm.ops.activation import SILU
from llm.ops.linear import activated_linear, linear, logits
from llm.ops.rows import embed
from llm.weights.specs import Linear
from tests.support.dequantize import dequantized_inputs, dequantized_weights
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms
from tests.support.models import SMALL_VOCAB, make_small
from tests.support.ops import (
    Kernels,
    assert_close,
    by_definition,
    randn,
    random_matrix,
    row_errors,
    whole_texts,
)

every_build = pytest.mark.parametrize("build", BUILDS)
every_width = pytest.mark.parametrize("bits", [8, 4])
# For normally distributed weights. The best fixed 16 levels would lose 0.097.
WEIGHT_ERROR = {8: 0.0072, 4: 0.09}


def dequantized(kernels, op, x, matrix, *args):
    weights = Linear(dequantized_weights(kernels, matrix), matrix.data.bias)
    inputs = dequantized_inputs(kernels, matrix, x)
    return by_definition(op, inputs, replace(matrix, data=weights), *args)


def total_error(actual, expected):
    return row_errors(actual.flatten(), expected.flatten())


@every_build
@every_width
def test_every_number_of_rows_in_a_tile(build, bits):
    kernels, matrix = Kernels(build, bits=bits), random_matrix(37, 70, has_bias=True)
    x = randn(20, 70)
    x[3] = 0
    together = kernels.run(linear, x, matrix)
    assert_close(together, dequantized(kernels, linear, x, matrix))
    for rows in range(1, len(x)):
        assert torch.equal(kernels.run(linear, x[-rows:], matrix), together[-rows:])


# The last has several slices of the depth.
@every_build
@every_width
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 2), (5, 64, 128), (67, 35, 4098)])
def test_a_product_equals_the_dequantized_one(build, bits, rows, outputs, inputs):
    kernels = Kernels(build, bits=bits)
    args = (linear, randn(rows, inputs), random_matrix(outputs, inputs), randn(rows, outputs), 0.3)
    assert_close(kernels.run(*args), dequantized(kernels, *args))


@every_build
@every_width
def test_activated_products_and_logits_equal_the_dequantized_ones(build, bits):
    kernels, x = Kernels(build, bits=bits, vocab_size=90), randn(15, 134, spread=2)
    plain = random_matrix(90, 134, has_bias=True)
    for matrix in (plain, random_matrix(90, 134, has_bias=True, is_gated=True)):
        args = (activated_linear, x, matrix, SILU)
        assert_close(kernels.run(*args), dequantized(kernels, *args), kernels.rounding)
    args = (logits, x, plain, 0.5, 2.0)
    assert_close(kernels.run(*args), dequantized(kernels, *args))


@every_build
@every_width
def test_the_largest_codes_do_not_saturate(build, bits):
    """The rotation spreads a lone value evenly, so every code is at the end of its range."""
    kernels, matrix, x = Kernels(build, bits=bits), random_matrix(2, 64), torch.zeros(2, 64)
    matrix.data.weight.zero_()
    matrix.data.weight[:, 0] = x[:, 0] = torch.tensor([1.0, -1.0])
    assert total_error(kernels.run(linear, x, matrix), x @ matrix.data.weight.T) < 2**-6


@every_build
@every_width
def test_dequantized_weights_are_close_to_the_originals(build, bits):
    kernels, stack = Kernels(build, bits=bits), random_matrix(70, 256, count=2, is_gated=True)
    stack.data.weight.mul_(2.0 ** torch.randint(-12, 12, (140, 1)))
    decoded = torch.cat([dequantized_weights(kernels, stack, index) for index in range(2)])
    errors = row_errors(decoded, stack.data.weight)
    assert errors.mean() < WEIGHT_ERROR[bits]
    assert errors.max() < 1.4 * WEIGHT_ERROR[bits]


@every_build
@every_width
def test_small_weights_for_a_huge_input_are_not_drowned(build, bits):
    matrix, x = random_matrix(64, 256), randn(20, 256)
    x[:, 3] *= 64
    matrix.data.weight[:, 3] /= 64
    matrix.data.weight[:, 5] = matrix.data.weight[7] = 0
    actual = Kernels(build, bits=bits).run(linear, x, matrix)
    assert total_error(actual, by_definition(linear, x, matrix)) < 2 * WEIGHT_ERROR[bits]
    assert not actual[:, 7].any()


@every_build
@every_width
@pytest.mark.parametrize("huge", [3e19, float("inf"), float("nan")])
def test_a_huge_weight_or_input_spoils_only_its_own_results(build, bits, huge):
    matrix, x = random_matrix(64, 512), randn(9, 512)
    expected = by_definition(linear, x, matrix)
    matrix.data.weight[0, 3] = x[0, 300] = huge
    actual = Kernels(build, bits=bits).run(linear, x, matrix)
    assert total_error(actual[1:, 1:], expected[1:, 1:]) < 2 * WEIGHT_ERROR[bits]
    assert not (actual[0].abs() < 1e6).any()


@every_build
def test_an_embedding_is_read_from_8_bit_panels(build):
    kernels, table = Kernels(build, bits=4), random_matrix(301, 70, role="vocabulary")
    kernels.slots.tokens[0, :5] = tokens = [300, 0, 31, 32, 17]
    actual = kernels.run(embed, table, 2.0, chunks=whole_texts([5]))
    assert_close(actual, 2 * dequantized_weights(kernels, table)[tokens, :70])
    assert total_error(actual, 2 * table.data.weight[tokens]) < 1.3 * WEIGHT_ERROR[8]


def test_a_precise_matrix_is_not_quantized():
    args = (linear, randn(5, 70), random_matrix(9, 70, role="precise"))
    assert_close(Kernels(BUILDS[0], bits=4).run(*args), by_definition(*args))


def test_a_models_error_follows_the_width_that_was_asked_for(tmp_path):
    """The tests above bound the arithmetic. This one shows that the setting reaches the weights."""
    folder = make_small(tmp_path, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    text = np.random.default_rng(0).integers(SMALL_VOCAB, size=60).tolist(), [1, 2, 13, 40, 60]
    exact = our_logits(folder, torch.float32, *text)
    bf16, int8, int4 = (
        rms(our_logits(folder, BUILDS[0], *text, bits) - exact) / np.std(exact)
        for bits in (16, 8, 4)
    )
    assert 1.5 * bf16 < int8 < 0.04
    assert 4 * int8 < int4 < 16 * int8  # Four bits fewer make steps at most 16 times as wide.
