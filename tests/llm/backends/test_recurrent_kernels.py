"""The convolution and the scans in ragged chunks, against their definitions on whole texts."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from llm.backends.cpu.memory import round_up
from llm.cache.specs import RecurrentState
from llm.ops.activation import IDENTITY, SILU
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.scan import ScanSpec, gated_delta_rule, mamba2_scan
from tests.support.kernels import BUILDS
from tests.support.ops import Kernels, assert_close, by_definition, randn, vector, whole_texts

pytestmark = pytest.mark.parametrize("build", BUILDS)

# Chunks are shorter and longer than a convolution, and than the scans' runs of 8 tokens.
CUTS = ((1, 1, 2, 19, 1), (8, 9, 3), (2,))
ROWS, TEXTS = sum(map(sum, CUTS)), whole_texts(map(sum, CUTS))


def convolution(channels, taps, has_bias, activation):
    spec = ConvSpec(
        taps=taps,
        weight=vector(torch.randn(taps, channels)),
        bias=vector(torch.randn(channels)) if has_bias else None,
        activation=activation,
        state=RecurrentState(pieces=taps - 1, piece_floats=channels),
    )
    return spec, (causal_conv, randn(ROWS, channels), spec)


def scan(op, heads, key_heads, key_dim, value_dim, **options):
    spec = ScanSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_rates=vector(0.3 * torch.rand(heads)),
        step_bias=vector(torch.randn(heads)),
        state=RecurrentState(pieces=heads, piece_floats=key_dim * value_dim),
        **options,
    )
    queries, keys = randn(ROWS, key_heads * key_dim), randn(ROWS, key_heads * key_dim)
    values, steps = randn(ROWS, heads * value_dim), randn(ROWS, heads)
    keys[5] = 0  # It has no direction, and must not be divided by its length.
    if op is gated_delta_rule:
        steps[7, 0] = 100  # A naive softplus would overflow.
        return spec, (op, spec, queries, keys, values, steps, randn(ROWS, heads))
    return spec, (op, spec, queries, keys, values, steps, vector(torch.randn(heads)))


CASES = {
    "conv": partial(convolution, 70, 4, True, SILU),
    "conv_2_taps": partial(convolution, 3, 2, False, IDENTITY),
    "conv_wider_than_a_task": partial(convolution, 2048 + 37, 3, True, IDENTITY),
    "delta": partial(scan, gated_delta_rule, 6, 2, 14, 21),
    "delta_80": partial(scan, gated_delta_rule, 2, 2, 128, 80),
    "delta_256": partial(scan, gated_delta_rule, 1, 1, 256, 256),
    "mamba": partial(scan, mamba2_scan, 6, 3, 14, 21, step_limits=(0.3, 1.5)),
    "mamba_80": partial(scan, mamba2_scan, 2, 1, 128, 80),
}


@cache
def case(name):
    torch.manual_seed(0)
    spec, args = CASES[name]()
    return spec, args, by_definition(*args, chunks=TEXTS)


@pytest.mark.parametrize("name", CASES)
def test_each_chunk_continues_from_the_last_ones_state(name, build):
    spec, args, expected = case(name)
    assert_close(Kernels(build, spec).run_in_steps(*args, cuts=CUTS), expected)


@pytest.mark.parametrize("name", ["conv", "delta", "mamba", "mamba_80"])
def test_resuming_from_a_snapshot_inside_a_chunk_changes_no_bit(name, build):
    spec, args, _ = case(name)
    whole = Kernels(build, spec).run_in_steps(*args, cuts=[[sum(text)] for text in CUTS])
    assert torch.equal(Kernels(build, spec).run_in_steps(*args, cuts=CUTS, rejected=2), whole)


@pytest.mark.parametrize("name", ["conv", "delta", "mamba"])
def test_a_state_may_span_pages(name, build):
    spec, args, expected = case(name)
    earlier = replace(spec.state, pieces=3)
    piece_bytes = round_up(4 * spec.state.piece_floats, 64)
    # A page holds two pieces and has room to spare, so this state starts in the middle of one.
    kernels = Kernels(build, earlier, spec, page_bytes=2 * piece_bytes + 64)
    assert_close(kernels.run_in_steps(*args, cuts=CUTS), expected)
    own_pages = 1 + spec.state.pieces // 2
    assert kernels.written_pages == own_pages * sum(map(len, CUTS))


@pytest.mark.parametrize("name", ["conv", "delta"])
def test_a_state_may_lie_past_32_bit_offsets(name, build):
    spec, args, expected = case(name)
    kernels = Kernels(build, spec, cache_offset=2**33)  # That is 2**31 floats.
    assert_close(kernels.run_in_steps(*args, cuts=CUTS), expected)
    # An offset that wrapped round would be read back as well as it was written.
    assert kernels.written_pages == kernels.layout.state_pages * sum(map(len, CUTS))
