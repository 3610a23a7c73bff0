"""Attention in ragged chunks on every build, against its definition on whole texts."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from llm.cache.specs import KvState, Window
from llm.ops.attention import AttentionSpec, QueryScaling, attention
from tests.support.kernels import BUILDS
from tests.support.ops import (
    Kernels,
    by_definition,
    randn,
    random_rope,
    row_errors,
    vector,
    whole_texts,
)

# Chunks end before, on and after the edges of pages (32 tokens) and of spans (256).
LONG = ((1, 30, 1, 1, 222, 1, 1, 270, 1), (257, 2, 41), (2, 1))
SHORT = ((31, 1, 1, 37), (1, 1, 11))


def make_spec(heads=6, kv_heads=2, dim=14, value_dim=None, window=None, is_latent=False, **options):
    state = KvState(
        kv_heads=kv_heads,
        key_dim=dim,
        value_dim=value_dim or dim,
        window=window,
        values_in_keys=is_latent,
    )
    return AttentionSpec(heads=heads, state=state, scale=1.5 * dim**-0.5, **options)


def norms(**widths):
    weights = {name: vector(1 + 0.3 * torch.randn(width)) for name, width in widths.items()}
    return weights | {"norm_epsilon": 0.05}


LONG_CASES = {
    "grouped": make_spec,
    "one_head_each": lambda: make_spec(heads=3, kv_heads=3),
    "window_1": lambda: make_spec(window=Window(1)),
    "window_45": lambda: make_spec(window=Window(45)),
    "window_300": lambda: make_spec(heads=2, window=Window(300)),
    "window_past_32_bits": lambda: make_spec(heads=2, window=Window(2**32 + 5)),
    "chunked_50": lambda: make_spec(window=Window(50, is_chunked=True)),
    "chunked_256": lambda: make_spec(heads=2, window=Window(256, is_chunked=True)),
    "sinks": lambda: make_spec(sinks=vector(torch.tensor([-200.0, -1, 0, 3, 6, 200]))),
    "soft_cap": lambda: make_spec(soft_cap=2.0),
    "everything": lambda: make_spec(
        window=Window(128),
        soft_cap=5.0,
        sinks=vector(torch.randn(6)),
        rope=random_rope(7, amplitude=1.2),
        query_scaling=QueryScaling(strength=0.1, period=100),
        **norms(query_norm=14, key_norm=14, value_norm=14),
    ),
}
SHORT_CASES = {
    "query_scaling": lambda: make_spec(query_scaling=QueryScaling(strength=1, period=8, offset=1)),
    "partial_rope": lambda: make_spec(dim=64, rope=random_rope(10)),
    "proportional_rope": lambda: make_spec(heads=2, dim=512, rope=random_rope(64, distance=256)),
    "head_256": lambda: make_spec(heads=4, dim=256, **norms(query_norm=256, key_norm=256)),
    "narrow_values": lambda: make_spec(dim=48, value_dim=21),
    "group_wider_than_a_task": lambda: make_spec(heads=100, kv_heads=1),
    "latent": lambda: make_spec(
        heads=3,
        kv_heads=1,
        dim=576,
        value_dim=512,
        is_latent=True,
        rope=random_rope(32),
        **norms(key_norm=512),
    ),
}


def random_heads(spec, cuts):
    rows, state = sum(map(sum, cuts)), spec.state
    widths = [spec.heads * state.key_dim, state.kv_heads * state.key_dim]
    if not state.values_in_keys:
        widths.append(state.kv_heads * state.value_dim)
    return [randn(rows, width) for width in widths]


@cache
def case(name):
    torch.manual_seed(0)
    spec, cuts = (LONG_CASES | SHORT_CASES)[name](), LONG if name in LONG_CASES else SHORT
    args = (attention, spec, *random_heads(spec, cuts))
    return spec, args, cuts, by_definition(*args, chunks=whole_texts(map(sum, cuts)))


def assert_attends(kernels, actual, expected):
    """Where operands are bf16, the queries, the softmax and the result are each rounded."""
    assert row_errors(actual, expected).max() < (1e-2 if kernels.rounding else 5e-4)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", LONG_CASES | SHORT_CASES)
def test_attention_matches_its_definition(name, build):
    spec, args, cuts, expected = case(name)
    kernels = Kernels(build, spec)
    assert_attends(kernels, kernels.run_in_steps(*args, cuts=cuts), expected)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ["grouped", "everything", "head_256", "narrow_values", "latent"])
def test_an_8_bit_cache_is_close_to_the_definition(name, build):
    spec, args, cuts, expected = case(name)
    errors = row_errors(Kernels(build, spec, kv_bits=8).run_in_steps(*args, cuts=cuts), expected)
    assert errors.max() < 0.04
    assert errors.mean() < 0.018


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize("name", ["grouped", "chunked_50", "everything"])
def test_cuts_and_rejected_drafts_change_no_bit(name, kv_bits, build):
    spec, args, cuts, _ = case(name)
    alone, cut = (Kernels(build, spec, kv_bits=kv_bits) for _ in range(2))
    whole = alone.run(*args, chunks=whole_texts(map(sum, cuts)))
    assert torch.equal(cut.run_in_steps(*args, cuts=cuts, rejected=2), whole)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("name", "kv_bits"), [("grouped", 16), ("window_300", 8), ("chunked_50", 16), ("everything", 8)]
)
def test_spans_that_have_tasks_of_their_own_change_no_bit(name, kv_bits, build):
    """The short chunks lie on both sides of a span's edge, and across it."""
    spec, args, cuts, _ = case(name)
    whole = Kernels(build, spec, kv_bits=kv_bits).run(*args, chunks=whole_texts(map(sum, cuts)))
    kernels = Kernels(build, spec, kv_bits=kv_bits, threads=4)
    cuts = ((250, 3, 5, 1, 250, 6, 1, 12), (257, 2, 1, 40), (2, 1))
    assert torch.equal(kernels.run_in_steps(*args, cuts=cuts), whole)
    assert kernels.has_split_work


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("window", "kv_bits"), [(None, 8), (Window(1550), 16)])
def test_a_chunk_of_several_tasks_is_split_too_and_changes_no_bit(window, kv_bits, build):
    """Its first queries see nothing of its last span, and a window's last nothing of its first."""
    spec, cuts, were_split = make_spec(window=window), ((1750, 80),), []
    args = (attention, spec, *random_heads(spec, cuts))
    options = {"kv_bits": kv_bits, "max_length": 1830}
    whole = Kernels(build, spec, **options).run(*args, chunks=whole_texts([1830]))
    for threads in (5, 9, 15):  # Which of these splits depends on the build's tile.
        kernels = Kernels(build, spec, threads=threads, **options)
        assert torch.equal(kernels.run_in_steps(*args, cuts=cuts), whole)
        were_split.append(kernels.has_split_work)
    assert any(were_split)


@pytest.mark.parametrize("build", BUILDS)
def test_a_layer_reads_the_cache_of_an_earlier_one(build):
    """The layers in between have caches of their own, in the same pages and in other tables."""

    def four_layers(context, specs, queries, keys, values):
        first, *between, last = specs
        attention(context, first, queries, keys, values)
        for spec in between:
            attention(context, spec, queries, values, keys)
        return attention(context, last, queries)

    shared = make_spec(rope=random_rope(7))
    reader = replace(shared, **norms(query_norm=14))
    others = (make_spec(window=Window(9)), make_spec())
    args = (four_layers, (shared, *others, reader), *random_heads(shared, SHORT))
    kernels = Kernels(build, others, shared)
    expected = by_definition(*args, chunks=whole_texts(map(sum, SHORT)))
    assert_attends(kernels, kernels.run_in_steps(*args, cuts=SHORT), expected)


@pytest.mark.parametrize("build", BUILDS)
def test_keys_may_lie_past_32_bit_offsets(build):
    spec, args, cuts, expected = case("partial_rope")
    kernels = Kernels(build, spec, cache_offset=2**32)
    assert_attends(kernels, kernels.run_in_steps(*args, cuts=cuts), expected)
    # An offset that wrapped round would be read back as well as it was written.
    assert kernels.written_pages == 3 + 1
