"""Matmuls by weights that keep their file's codes, against those weights dequantized."""

from dataclasses import replace

import pytest
import torch

from llm.ops.activation import SILU
from llm.ops.linear import activated_linear, linear
from llm.ops.moe import ExpertsSpec, RouterSpec, experts, route
from llm.ops.rows import embed
from llm.step import Chunk
from llm.weights.quantized import Codes, Factor, assemble
from tests.support.coded import FORMATS, exact_operands, random_weights, stored_matrix
from tests.support.kernels import BUILDS
from tests.support.ops import Kernels, assert_close, by_definition, randn, row_errors

pytestmark = pytest.mark.parametrize("build", BUILDS)
every_format = pytest.mark.parametrize("block_format", FORMATS.values(), ids=FORMATS)
NIBBLES, BYTES = FORMATS["4 bits"], FORMATS["signed bytes"]


def two_slices(block_format):
    """A depth whose last superblock is short, where the format allows that."""
    return 1024 + block_format.block_size


@every_format
def test_any_rows_give_the_dequantized_product_with_the_same_bits(build, block_format):
    kernels, inputs = Kernels(build), two_slices(block_format)
    matrix = stored_matrix([random_weights(block_format, 37, inputs)], has_bias=True)
    x = exact_operands(35, inputs)
    together = kernels.run(linear, x, matrix)
    assert_close(together, by_definition(linear, x, matrix))
    for rows in (*range(1, 8), 13):
        assert torch.equal(kernels.run(linear, x[-rows:], matrix), together[-rows:])


@every_format
def test_a_lookup_gives_exactly_the_dequantized_row(build, block_format):
    kernels = Kernels(build)
    table = stored_matrix([random_weights(block_format, 37, two_slices(block_format))])
    chunks, tokens = [Chunk(0, 0, 4, 0, True)], [36, 0, 31, 17]
    kernels.slots.tokens[0, :4] = tokens
    assert torch.equal(kernels.run(embed, table, 1, chunks=chunks), table.data.weight[tokens])


@pytest.mark.parametrize("name", ["2 bits", "signed bytes", "e4m3"])
def test_threads_and_blocks_of_rows_change_no_bit(build, name):
    x, matrix = randn(550, 2048), stored_matrix([random_weights(FORMATS[name], 230, 2048)])
    together, kernels = Kernels(build, threads=2).run(linear, x, matrix), Kernels(build, threads=7)
    assert row_errors(together, by_definition(linear, x, matrix)).max() < 0.02
    for first, end in (0, 1), (530, 550):
        assert torch.equal(kernels.run(linear, x[first:end], matrix), together[first:end])
    assert kernels.has_split_work


@pytest.mark.parametrize(("bits", "kind"), [(4, "unsigned"), (8, "unsigned"), (8, "signed")])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_and_operands_do_not_saturate(build, bits, kind, byte):
    codes = Codes(torch.full((1, 8 * bits), byte, dtype=torch.uint8), bits, kind)
    matrix = stored_matrix([assemble("extreme", codes, [Factor(torch.ones(1, 1), 64)])])
    x, kernels = torch.tensor([[127.0], [-127.0]]).expand(2, 64), Kernels(build)
    for rows in (x, x[:1], x[1:]):
        assert torch.equal(kernels.run(linear, rows, matrix), by_definition(linear, rows, matrix))


def test_reordered_columns_meet_their_own_inputs(build):
    weights = random_weights(FORMATS["zero points"], 37, 384, has_order=True)
    args = (linear, exact_operands(9, 384, weights.input_order), stored_matrix([weights]))
    assert_close(Kernels(build).run(*args), by_definition(*args))


def test_parts_of_different_forms_keep_their_outputs(build):
    first, second, third = (random_weights(each, 21, 96) for each in (NIBBLES, NIBBLES, BYTES))
    matrix = stored_matrix([first, second, randn(5, 96, spread=0.01), third], has_bias=True)
    kernels, args = Kernels(build), (linear, exact_operands(9, 96), matrix, None, 0.5)
    assert [piece.outputs for piece in kernels.load(matrix).data] == [42, 5, 21]
    assert_close(kernels.run(*args), by_definition(*args))


@pytest.mark.parametrize("ups", [NIBBLES, BYTES], ids=["alike", "different"])
def test_gates_and_ups(build, ups):
    parts = [random_weights(NIBBLES, 45, 96), random_weights(ups, 45, 96)]
    kernels, matrix = Kernels(build), stored_matrix(parts, has_bias=True, is_gated=True)
    args = (activated_linear, exact_operands(9, 96), matrix, SILU)
    assert_close(kernels.run(*args), by_definition(*args), kernels.rounding)


@pytest.mark.parametrize(("ups", "has_order"), [(NIBBLES, False), (BYTES, False), (NIBBLES, True)])
def test_experts(build, ups, has_order):
    def stack(formats, outputs, inputs, **options):
        # The first expert's columns are in order, whatever the others' are.
        matrices = (
            [random_weights(each, outputs, inputs, has_order=has_order and at) for each in formats]
            for at in range(3)
        )
        return stored_matrix(*matrices, has_bias=True, active=2, **options)

    def mixture(context, x, router_logits, spec):
        routing = route(context, router_logits, RouterSpec(experts=3, active=2))
        return experts(context, x, routing, spec)

    up, down = stack([NIBBLES, ups], 64, 96, is_gated=True), stack([BYTES], 96, 64)
    spec, kernels = ExpertsSpec(up=up, down=down, activation=SILU), Kernels(build)
    x, router_logits = randn(110, 96, spread=100), torch.randn(110, 3)
    together = kernels.run(mixture, x, router_logits, spec)
    assert row_errors(together, by_definition(mixture, x, router_logits, spec)).max() < 0.03
    assert torch.equal(kernels.run(mixture, x[7:8], router_logits[7:8], spec), together[7:8])


def test_a_nan_stays_in_its_row(build):
    x, matrix = randn(5, 96), stored_matrix([random_weights(NIBBLES, 45, 96)])
    x[2, 69] = torch.nan
    assert Kernels(build).run(linear, x, matrix).isnan().sum(dim=1).tolist() == [0, 0, 45, 0, 0]


def test_a_precise_matrix_is_dequantized(build):
    matrix = stored_matrix([random_weights(BYTES, 8, 96)])
    kernels = Kernels(build)
    assert kernels.load(matrix).data.coding
    assert not kernels.load(replace(matrix, role="precise")).data.coding
