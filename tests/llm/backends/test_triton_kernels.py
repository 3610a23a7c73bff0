"""The Triton kernels in the interpreter, op by op against the definitions."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from llm.backends.cuda.kernels import experts as expert_kernels
from llm.cache.specs import KvState, RecurrentState, Window
from llm.ops.activation import IDENTITY, SIGMOID, SILU, Activation, gate
from llm.ops.attention import AttentionSpec, QueryScaling, attention
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.moe import ExpertGroups, ExpertsSpec, RouterSpec, Routing, experts, route
from llm.ops.norm import Norm, rms_norm
from llm.ops.scan import ScanSpec, gated_delta_rule, mamba2_scan
from llm.step import PAGE_TOKENS, Chunk, ChunkStates, pages_for
from tests.support.cards.nvidia import Nvidia
from tests.support.cards.nvidia_tensors import spoil
from tests.support.cards.ops import OpRig, matrix, rope, vector

# Padding rows hold NaN or whatever was in memory, and the interpreter's NumPy warns of that.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CLAMPED = Activation("silu", slope=1.702, limit=1.5, up_offset=1.0)
torch.manual_seed(0)  # For the weights in the tests' parameters.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return vector(torch.randn(shape))


def column_slices(tokens, *widths):
    """Views of one wider tensor, whose last row is padding."""
    whole = torch.randn(tokens + 1, sum(widths) + 3)
    whole[-1] = torch.nan
    return whole[:, 3:].split(widths, dim=1)


def chunks_at(*spans):
    """The second has LongRoPE's long factors."""
    return [
        Chunk(slot=slot, start=start, length=length, logits=1, is_prompt=True, is_long=slot == 1)
        for slot, (start, length) in enumerate(spans)
    ]


def assert_close(found, expected, **options):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4, **options)


def assert_same_result_and_cache(rig, op, arguments, chunks, states=()):
    """The kernel gets a row of padding too, which may be written to the spare page alone."""
    before = rig.cache.clone()
    unpadded = [each[:-1] if torch.is_tensor(each) else each for each in arguments]
    expected = op(rig.definition_context(chunks, states), *unpadded)
    expected_cache = rig.cache.clone()
    rig.cache.copy_(before)
    found = op(rig.kernel_context(chunks, len(expected) + 1, states), *arguments)
    assert_close(found[:-1], expected)
    assert_close(rig.cache[:-1], expected_cache[:-1], equal_nan=True)


def attention_spec(heads=4, kv_heads=2, dim=20, value_dim=None, window=None, **options):
    state = KvState(
        kv_heads=kv_heads,
        key_dim=dim,
        value_dim=value_dim or dim,
        window=window,
        values_in_keys=options.pop("values_in_keys", False),
    )
    return AttentionSpec(heads=heads, state=state, scale=dim**-0.5, norm_epsilon=0.01, **options)


def check_attention(spec, spans, inputs="qkv", beside=()):
    """All of the cache is NaN but the visible keys, and pages behind a window do not exist."""
    state, chunks = spec.state, chunks_at(*spans)
    length = max(chunk.start + chunk.length for chunk in chunks)
    # Another group's layer comes first, so that this one's page table is not the first.
    states = [replace(state, window=Window(9999)), state]
    pages = len(chunks) * pages_for(length)
    rig = OpRig(states, [spec, *beside], pages=pages, slots=len(chunks), length=length)
    rig.cache[:], rig.slots.page_tables[:] = torch.nan, 1 << 30
    free, cache = np.random.default_rng(0).permutation(pages).tolist(), state.data
    for chunk in chunks:
        first = max(0, state.window.first_visible(chunk.start)) if state.window else 0
        table, end = rig.slots.page_tables[cache.table, chunk.slot], chunk.start + chunk.length
        for index in range(first // PAGE_TOKENS, pages_for(end)):
            table[index] = free.pop()
        for position in range(first, end if inputs == "q" else chunk.start):
            for cached in (cache.keys, cache.values):
                cached[table[position // PAGE_TOKENS], position % PAGE_TOKENS].normal_()
    widths = [spec.heads * state.key_dim, cache.keys[0, 0].numel(), cache.values[0, 0].numel()]
    given = dict(zip("qkv", column_slices(sum(n for _, n in spans), *widths), strict=True))
    assert_same_result_and_cache(rig, attention, [spec, *map(given.get, inputs)], chunks)


# Each has a short tile whose keys are split. Only the last is large enough for long tiles too.
DECODING, MIXED, PROMPTS = [(1100, 1), (0, 1)], [(255, 1), (62, 7)], [(300, 1), (33, 66)]
LATENT = {"kv_heads": 1, "dim": 28, "value_dim": 20, "values_in_keys": True}
ATTENTION_OPTIONS = {
    "long_rope": (attention_spec(heads=1, kv_heads=1, rope=rope(10)), DECODING, "qkv"),
    "sliding_window_and_sinks": (
        attention_spec(heads=6, window=Window(70), sinks=random(6)),
        MIXED,
        "qkv",
    ),
    "chunked_window_and_query_scaling": (
        attention_spec(
            heads=2,
            kv_heads=1,
            window=Window(40, is_chunked=True),
            query_scaling=QueryScaling(strength=0.5, period=16, offset=1),
        ),
        PROMPTS,
        "qkv",
    ),
    "keys_as_values_with_norms_and_partial_rope": (
        attention_spec(
            rope=rope(3, 10), query_norm=random(20), key_norm=random(14), value_norm=random(20)
        ),
        MIXED,
        "qkk",
    ),
    "another_layers_cache_and_soft_cap": (attention_spec(kv_heads=1, soft_cap=1.5), MIXED, "q"),
    "latent_cache": (
        attention_spec(heads=5, **LATENT, rope=rope(4), key_norm=random(20)),
        MIXED,
        "qk",
    ),
}


@pytest.mark.parametrize("name", ATTENTION_OPTIONS)
def test_attention_reads_only_the_visible_keys(name):
    check_attention(*ATTENTION_OPTIONS[name])


@pytest.mark.slow
@pytest.mark.parametrize("spans", [DECODING, MIXED, PROMPTS])
@pytest.mark.parametrize("name", ATTENTION_OPTIONS)
def test_attention_has_every_option_at_every_size_of_step(name, spans):
    spec, _, inputs = ATTENTION_OPTIONS[name]
    check_attention(spec, spans, inputs)


def test_a_small_prompt_on_a_long_context_merges_each_of_its_tokens():
    check_attention(attention_spec(kv_heads=1), [(250, 7)])


def test_attention_spreads_a_tile_that_suits_another_layer_over_several_programs():
    spec = attention_spec(heads=6, kv_heads=1, value_dim=12)
    check_attention(spec, [(30, 9)], beside=[attention_spec(heads=2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "inputs"),
    [
        (attention_spec(heads=8, kv_heads=1, dim=512, rope=rope(64, 256)), "qkk"),
        (attention_spec(heads=128, **LATENT | {"dim": 576, "value_dim": 512}, rope=rope(32)), "qk"),
        (attention_spec(heads=34), "qkv"),
        (attention_spec(heads=9, kv_heads=9), "qkv"),
    ],
)
def test_attention_takes_wide_heads_and_many_heads(spec, inputs):
    check_attention(spec, [(70, 1), (30, 7)], inputs)


def check_recurrent(op, state, arguments):
    """A new text, a decoding token and a draft with a state for each token, in a cache of NaN."""
    # Another layer's state comes first. Pages have room for two pieces, so this one straddles them.
    other = RecurrentState(pieces=3, piece_floats=state.piece_floats)
    page_bytes = 2 * 64 * pages_for(4 * state.piece_floats, 64)
    with mock.patch("llm.cache.layout._best_page_bytes", return_value=page_bytes):
        rig = OpRig([other, state], pages=64)
    rig.cache[:] = torch.nan
    free = np.random.default_rng(0).permutation(rig.pages).tolist()

    def entry():
        return [free.pop() for _ in range(rig.layout.state_pages)]

    states = [
        ChunkStates(None, {2: entry(), 5: entry()}),
        ChunkStates(entry(), {41: entry()}),
        ChunkStates(entry(), {8: entry(), 9: entry(), 10: entry()}),
    ]
    for each in states[1:]:
        state.data.write(each.source, torch.randn(state.pieces, state.piece_floats))
    assert_same_result_and_cache(rig, op, arguments, chunks_at((0, 5), (40, 1), (7, 3)), states)
    before = rig.cache.clone()
    op(rig.kernel_context([], 10), *arguments)
    assert_close(rig.cache, before, equal_nan=True)


def conv_spec(taps, channels, activation=SILU, bias=None):
    state = RecurrentState(pieces=taps - 1, piece_floats=channels)
    weight = random(taps, channels)
    return ConvSpec(taps=taps, weight=weight, bias=bias, activation=activation, state=state)


def scan_spec(heads, key_heads, key_dim, value_dim, **options):
    return ScanSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_rates=vector(torch.rand(heads)),
        step_bias=random(heads),
        state=RecurrentState(pieces=heads, piece_floats=key_dim * value_dim),
        **options,
    )


@pytest.mark.parametrize("spec", [conv_spec(4, 1030, bias=random(1030)), conv_spec(3, 7, IDENTITY)])
def test_the_convolution_writes_only_its_target_states(spec):
    check_recurrent(causal_conv, spec.state, [*column_slices(9, spec.state.piece_floats), spec])


def test_the_delta_rule_writes_only_its_target_states():
    spec = scan_spec(heads=4, key_heads=2, key_dim=6, value_dim=10)
    check_recurrent(gated_delta_rule, spec.state, [spec, *column_slices(9, 12, 12, 40, 4, 4)])


def test_mamba2_writes_only_its_target_states():
    spec = scan_spec(heads=2, key_heads=1, key_dim=6, value_dim=34, step_limits=(0.3, 1.2))
    check_recurrent(mamba2_scan, spec.state, [spec, *column_slices(9, 6, 6, 68, 2), random(2)])


def test_kernels_reach_pages_whose_offsets_need_more_than_32_bits():
    """The cache spans gigabytes, but only the pages that are touched take memory."""
    specs = attention_spec(heads=1, kv_heads=1), conv_spec(2, 20), scan_spec(1, 1, 4, 20)
    attend, conv, scan = specs
    chunks, [x] = chunks_at((0, 9)), column_slices(9, 20)
    states = [each.state for each in specs]
    page_floats = OpRig(states).cache.shape[1]
    rig = OpRig(states, [attend], pages=(1 << 31) // page_floats + 9)
    rig.slots.page_tables[:] = rig.pages - 1
    target = [rig.pages - 2 - index for index in range(rig.layout.state_pages)]

    def run(context, x):
        result = attention(context, attend, x, x, x)
        causal_conv(context, x, conv)
        mamba2_scan(context, scan, x[:, :4], x[:, 4:8], x, x[:, :1], scan.step_bias)
        return result[:9], rig.cache[-9:-1].clone()

    chunk_states = [ChunkStates(None, {9: target})]
    found = run(rig.kernel_context(chunks, 10, chunk_states), x)
    rig.cache[-9:] = 0
    assert_close(found, run(rig.definition_context(chunks, chunk_states), x[:9]))


@pytest.fixture(scope="module")
def context():
    """For the ops that read nothing of a step."""
    return OpRig([RecurrentState(pieces=1, piece_floats=1)]).kernel_context([], 1)


@pytest.mark.parametrize(
    ("counts", "activation", "has_biases", "weighs_inputs"),
    [
        ([17, 0, 1, 2, 0], CLAMPED, True, False),
        ([0, 3, 1], SILU, True, True),
        ([2, 0, 4], Activation("relu2"), False, False),
        pytest.param([0, 130, 70], SILU, False, False, marks=pytest.mark.slow),
    ],
)
def test_experts_read_only_the_picked_weights(
    context, counts, activation, has_biases, weighs_inputs
):
    counts, is_gated = torch.tensor(counts), activation.kind != "relu2"

    def stack(outputs, inputs, is_gated):
        weights = torch.randn(len(counts), outputs, inputs) / inputs**0.5
        weights[counts == 0] = torch.nan
        biases = torch.randn(len(counts) * outputs) if has_biases else None
        return matrix(weights.flatten(0, 1), biases, len(counts), is_gated)

    spec = ExpertsSpec(
        up=stack(36 if is_gated else 18, 70, is_gated),
        down=stack(70, 18, is_gated=False),
        activation=activation,
        weighs_inputs=weighs_inputs,
    )
    assignments = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(counts.sum())]
    routing = Routing(assignments.view(-1, 2), torch.rand(len(assignments) // 2, 2))
    x, onto = (each[:-1] for each in column_slices(len(assignments) // 2, 70, 70))
    # The definition takes a token's expert once at most, so it gets one rank at a time.
    expected = onto
    for rank in ([0], [1]):
        one = Routing(routing.experts[:, rank], routing.weights[:, rank])
        expected = experts.definition(context, x, one, spec, expected, 0.7)
    assert_close(experts(context, x, routing, spec, onto, 0.7), expected)


@pytest.mark.parametrize("per_expert", [8, 24, 48, 600])
def test_each_tile_of_bfloat16_experts_gives_the_products(per_expert, monkeypatch):
    """The interpreter multiplies in float32 only. One expert in three is another rank's."""
    tile_for = expert_kernels._tile_for
    monkeypatch.setattr(expert_kernels, "_tile_for", lambda x, _: tile_for(x, torch.bfloat16))
    monkeypatch.setattr(expert_kernels, "_TILES_IN_A_GROUP", 4)
    chosen, weights = torch.randint(3, [2 * per_expert]), torch.randn(2, 260, 130) / 12
    x, assignments = torch.randn(len(chosen), 130), expert_kernels.sort_assignments(chosen, 2)
    stack, is_own = matrix(weights.flatten(0, 1), count=2), chosen < 2
    found = expert_kernels.multiply_assignments(x, stack, assignments)
    expected = (x @ weights.mT)[chosen % 2, torch.arange(len(x))]
    assert_close(found[is_own], expected[is_own])


def test_experts_of_other_ranks_add_nothing(context, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled_new_empty)
    up, down = matrix(torch.randn(2 * 8, 16), count=2), matrix(torch.randn(2 * 16, 8), count=2)
    spec, x = ExpertsSpec(up=up, down=down, activation=Activation("relu2")), torch.randn(2, 16)
    routing = Routing(torch.tensor([[2, 1], [2, 2]]), torch.tensor([[0, 0.5], [0, 0]]))
    own = Routing(routing.experts[:1, 1:], routing.weights[:1, 1:])
    expected = torch.cat([experts.definition(context, x[:1], own, spec), torch.zeros(1, 16)])
    assert_close(experts(context, x, routing, spec), expected)


def spoiled_new_empty(tensor, *shape, **options):
    return spoil(tensor.new_zeros(*shape, **options))


def test_routing_with_every_option_replays_from_a_graph(context, monkeypatch):
    spec = RouterSpec(
        experts=12,
        active=3,
        scoring="sigmoid",
        bias=random(12),
        groups=ExpertGroups(count=4, kept=2, ranked_by=2),
        scale=2.5,
        expert_scales=random(12),
    )
    logits = torch.full((5, 12), torch.nan)
    card = Nvidia().install(monkeypatch)
    vectors = {x: vector(card.holding(getattr(spec, x).data)) for x in ("bias", "expert_scales")}
    arguments = card.holding(logits), replace(spec, **vectors)
    with card.capture() as graph:
        replayed = route(context, *arguments)
    logits.normal_()
    graph.replay()
    assert_close([each.cpu() for each in replayed], route(context, logits, spec))


@pytest.mark.parametrize("activation", [IDENTITY, SIGMOID, CLAMPED, Activation("gelu_tanh")])
@pytest.mark.parametrize("gate_columns", [1, 1030])
def test_gates_serve_a_column_or_a_whole_row(context, activation, gate_columns):
    x, gates = column_slices(2, 1030, gate_columns)
    expected = gate.definition(context, x, gates, activation)
    assert_close(gate(context, x, gates, activation), expected, equal_nan=True)


@pytest.mark.parametrize("group", [None, 14, 350])
def test_the_norm_takes_groups_and_adds_onto_a_slice(context, group):
    (x, onto), norm = column_slices(2, 1050, 1050), Norm(random(1050), 0.01, group)
    expected = rms_norm.definition(context, x, norm, onto)
    assert_close(rms_norm(context, x, norm, onto), expected, equal_nan=True)
