"""The real Gaudi code, against a stand-in for the bridge."""

import gc
import threading
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch

from app.cli.check import check
from llm.backends.device import Device
from llm.backends.hpu import backend as hpu
from llm.backends.hpu.attention import FlatAttention, GroupAttention
from llm.backends.hpu.cache import StripCache
from llm.backends.hpu.device import GaudiCard
from llm.backends.hpu.inputs import GroupInputs
from llm.backends.hpu.ops import SplitStack, fuse_if_possible
from llm.backends.tensors.backend import kv_bytes
from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState
from llm.engine.trial import try_generating
from llm.errors import LoadError
from llm.frontend.events import Failed, Finished
from llm.layers.decoder import Decoder
from llm.ops.activation import Activation, ActivationKind
from llm.ops.attention import AttentionSpec
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.settings import EngineSettings
from llm.step import Chunk, StepPlan
from llm.weights.specs import Linear, Matrix
from tests.support.cards.gaudi import Gaudi
from tests.support.cards.workload import mixed_load, prompt, reference, rounding_error, steered
from tests.support.engine import Harness, assert_close, job
from tests.support.families import VARIANTS
from tests.support.models import make_small

MB = 1 << 20
SMALL = {"slots": 3, "max_model_len": 128, "max_num_batched_tokens": 64}
# Every shape is run and captured at start, which is where these tests spend their time.
FEW_SHAPES = {"max_num_batched_tokens": 4}
BF16 = 0.03
# Rounding to bfloat16 can change a router's choice, unless it chooses every expert.
EVERY_EXPERT = {
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
    "gemma4_moe": {"top_k_experts": 6},
    "gpt_oss": {"num_experts_per_tok": 5},
    "llama4_scout": {"num_experts_per_tok": 5},
}


@pytest.fixture
def card(monkeypatch):
    # Each halving repeats the same ops. test_samplers_agree.py runs them all on this card.
    monkeypatch.setattr("llm.ops.sampling.HALVINGS", 2)
    return Gaudi(256 * MB, is_lazy=True).install(monkeypatch)


def on_gaudi(folder, **settings):
    return Harness(folder, device="auto", **SMALL | settings)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def make_variant(folder, name, **changes):
    """Its windows are shorter than the workload."""
    variant = VARIANTS[name] | {"initializer_range": 0.08}
    variant |= {key: 40 for key in ("sliding_window", "attention_chunk_size") if key in variant}
    return make_small(folder, **variant | changes)


@pytest.mark.parametrize(
    "variant",
    [
        "gpt_oss",
        "deepseek_v3",
        *map(slow, ["biases", "gemma3", "gemma4_moe", "gemma4_shared_kv", "llama4_scout"]),
    ],
)
def test_graphs_give_the_references_answers(card, variant, tmp_path, caplog):
    folder = make_variant(tmp_path, variant, **EVERY_EXPERT.get(variant, {}))
    every_graph = {"max_graph_capture_tokens": 999, "graph_memory_bytes": -1}
    with on_gaudi(folder, **FEW_SHAPES | every_graph) as harness:
        assert_close(harness.run(*mixed_load()), reference(folder), 2 * rounding_error(folder))
        for phase in ("prefill", "decode"):
            assert harness.steps(phase)["replay"] == sum(harness.steps(phase).values()) > 0
    assert "No graph" not in caplog.text
    assert ("mixture_of_experts" in card.ran) == (variant == "deepseek_v3")


def test_nothing_compiles_after_warm_up_and_a_replay_runs_no_decoder(card, small, monkeypatch):
    sampled = [job(prompt(40, 5), temperature=1), job(prompt(5), temperature=1, top_p=0.5)]
    with on_gaudi(small) as harness:
        programs = set(card.programs)
        assert_close(harness.run(*mixed_load()), reference(small), BF16)
        assert harness.steps("prefill")["bypass"] > 0
        monkeypatch.setattr(Decoder, "forward", None)
        assert all(isinstance(each.events[-1], Finished) for each in harness.run(*sampled))
    assert card.programs == programs


def test_a_stale_input_would_be_caught(card, small, monkeypatch):
    def into_a_new_tensor(self, packed, batch):
        self._device.upload(self._packer.pack(batch))

    monkeypatch.setattr(hpu.StaticBackend, "_stage", into_a_new_tensor)
    with on_gaudi(small, **FEW_SHAPES) as harness:
        results = harness.run(*mixed_load())
    with pytest.raises(AssertionError):
        assert_close(results, reference(small), BF16)


def test_a_changed_shape_would_be_caught(card, small, caplog):
    with on_gaudi(small, max_num_batched_tokens=1) as harness:
        graphs = harness.engine.core.runner.dispatcher.store.graphs
        graphs.update(dict.fromkeys(graphs, graphs[max(graphs)]))
        [result] = harness.run(job([5]))
    assert isinstance(result.events[-1], Failed)
    assert "an input of" in caplog.text


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(4),
        lambda x: x[:2].add_(1),
        lambda x: x.double(),
        lambda x: x.new_zeros(MB, 100),
    ],
)
def test_the_stand_in_rejects_in_a_capture_what_the_bridge_does(card, forbidden):
    device = GaudiCard()
    values = device.zeros([4], torch.float32)
    device.record(lambda: values.add_(1)).replay()
    assert values.cpu().tolist() == [2] * 4
    with pytest.raises(RuntimeError):
        device.record(lambda: forbidden(values))


def test_a_graph_that_goes_during_a_capture_does_not_end_it(card):
    device = GaudiCard()
    values = device.zeros([4], torch.float32)
    dropped, garbage = ([device.record(lambda: values * 2)] for _ in range(2))
    garbage.append(garbage)

    def run():
        nonlocal garbage
        (retiring := threading.Thread(target=dropped.clear)).start()
        retiring.join()
        garbage = None
        gc.collect()
        values.add_(1)

    kept = device.record(run)
    kept.replay()
    assert values.cpu().tolist() == [2] * 4
    device.release_unused_memory()
    assert len(card.graphs) == 1


LONG_CONTEXTS = {"slots": 1, "max_model_len": 1024, "max_num_batched_tokens": 128}


def serve_long_and_cached_prompts(harness):
    text = prompt(1000)
    prompts = [text[:length] for length in (1000, 140, 300, 570, 990)]
    return [harness.run(job(each, 2))[0].events[-1] for each in prompts]


def test_without_the_bypass_long_and_cached_prompts_exhaust_the_card(small, monkeypatch, caplog):
    card = Gaudi(40 * MB, is_lazy=True).install(monkeypatch)
    unlimited = LONG_CONTEXTS | {"graph_memory_bytes": -1}
    with on_gaudi(small, **unlimited, max_graph_capture_tokens=9999) as harness:
        card.memory = card.in_use + 8 * MB
        assert not card.failed_allocations
        serve_long_and_cached_prompts(harness)
    assert card.failed_allocations
    assert "so eager: PT_DEVMEM Allocation failed" in caplog.text

    card = Gaudi(40 * MB, is_lazy=True).install(monkeypatch)
    with on_gaudi(small, **unlimited) as harness:
        card.memory = card.in_use + 8 * MB
        ends = serve_long_and_cached_prompts(harness)
    assert not card.failed_allocations
    assert [end.usage.cached_tokens for end in ends] == [0, 128, 288, 544, 960]


def test_a_capture_that_runs_out_of_memory_leaves_its_step_to_run_eagerly(card, small, caplog):
    with on_gaudi(small, max_graph_capture_tokens=999) as harness:
        held = card.graph_bytes
        card.memory = card.in_use + MB // 3
        for _ in range(2):
            assert_close(harness.run(*mixed_load()), reference(small), BF16)
        assert harness.steps("prefill")["eager"] > 1
        assert harness.engine.stats().graph_bytes == card.graph_bytes == held
    assert caplog.text.count("No graph for 32 prompt tokens on 4 pages") == 1


@pytest.mark.parametrize("steps", [160, slow(1000)])
def test_random_shapes_never_exceed_the_budget(card, steps, tmp_path):
    budget, rng = 2 * MB, np.random.default_rng(0)
    folder = make_small(tmp_path, num_hidden_layers=1)
    settings = {"max_graph_capture_tokens": 9999, "graph_memory_bytes": budget}
    dispatcher = on_gaudi(folder, **LONG_CONTEXTS | settings).engine.core.runner.dispatcher
    for step in range(steps):
        longest = (100, 800)[4 * step // steps % 2]  # The load shifts, and the graphs must follow.
        start, length = int(rng.integers(longest)), int(rng.integers(1, 129))
        is_prompt = step % 2 == 0
        dispatcher.run(StepPlan([Chunk(0, start, length if is_prompt else 1, 1, is_prompt)], []))
        assert card.graph_bytes == dispatcher.store.nbytes <= budget
    assert 0 < dispatcher.store.evictions < steps // 10
    assert dispatcher.steps["decode"]["replay"] > dispatcher.steps["decode"]["eager"]
    assert not card.failed_allocations


def test_the_cache_is_sized_from_the_cards_free_memory(small, monkeypatch):
    card = Gaudi(12 * MB, is_lazy=True).install(monkeypatch)
    harness = on_gaudi(small, slots=64, max_num_batched_tokens=1)
    cache_bytes = harness.engine.stats().pages * harness.backend.cache_layout.page_bytes
    assert 0.65 * card.memory < cache_bytes < 0.75 * card.memory


@pytest.mark.parametrize(
    ("memory", "settings", "cause"),
    [
        (MB // 10, {}, "the device hpu cannot hold the weights"),
        (3 * MB // 2, LONG_CONTEXTS, "cannot run: PT_DEVMEM.*lower kv-cache-memory-bytes"),
        (MB, {"graph_memory_bytes": MB // 2, "kv_cache_memory_bytes": MB // 2}, "only .* MiB"),
        (MB, {"dtype": "float32"}, "no float32 on a Gaudi"),
        (MB, {"quantization": "int8"}, "llama models get the hpu back end on the device hpu"),
    ],
)
def test_what_the_card_cannot_do_is_refused_at_start(small, monkeypatch, memory, settings, cause):
    Gaudi(memory, is_lazy=True).install(monkeypatch)
    with pytest.raises(LoadError, match=cause):
        on_gaudi(small, **settings)


@pytest.mark.parametrize(
    ("variant", "layers", "kinds"),
    [
        # The last layer is a kind of its own, since it drops the rows that need no logits.
        ("tied", 3, 2),
        slow("gpt_oss", 6, 3),
        slow("deepseek_v3", 4, 3),
        slow("llama4_scout", 6, 3),
        slow("gemma4_shared_kv", 5, 5),  # Each reads other columns of the per-layer inputs.
    ],
)
def test_equal_layers_compile_once_without_a_graph_break(
    variant, layers, kinds, tmp_path, monkeypatch, caplog
):
    card = Gaudi(256 * MB, is_lazy=False).install(monkeypatch)
    torch.compiler.reset()
    monkeypatch.setattr("llm.ops.sampling.HALVINGS", 1)  # Each takes long to trace.
    folder = make_variant(
        tmp_path, variant, num_hidden_layers=layers, **EVERY_EXPERT.get(variant, {})
    )
    caplog.set_level("INFO")
    with on_gaudi(folder, max_num_batched_tokens=2, max_graph_capture_tokens=999) as harness:
        compilations = kinds * len(harness.engine.core.runner.dispatcher.store.graphs)
        compilations += 2 * len(harness.backend._sampler._sizes)  # Top-k and top-p.
        assert card.compilations == compilations > 8  # Past dynamo's default limit.
        assert_close(harness.run(*mixed_load()), reference(folder), 2 * rounding_error(folder))
        assert harness.steps("prefill")["eager"] == harness.steps("decode")["eager"] == 0
        [result] = harness.run(job([5], 2, temperature=1, top_k=9, top_p=0.5))
        assert isinstance(result.events[-1], Finished)
    assert card.compilations == compilations
    assert "A prompt that bypasses runs uncompiled" in caplog.text


@pytest.mark.parametrize(("variant", "op"), [("lfm2", "causal_conv"), ("qwen3_next", "delta_rule")])
def test_a_recurrent_model_is_refused_without_its_weights(card, variant, op, tmp_path):
    (make_small(tmp_path, **VARIANTS[variant]) / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=f"needs the op .*{op}.*, which the hpu back end lacks"):
        on_gaudi(tmp_path)


def test_a_card_that_is_lost_ends_the_engine(card, small, monkeypatch):
    with on_gaudi(small, max_num_batched_tokens=1) as harness:
        monkeypatch.setattr(GaudiCard, "launch", lambda self: 1 / 0)
        monkeypatch.setattr(GaudiCard, "stage", lambda *_: 1 / 0)
        [result] = harness.run(job([5]))
        assert isinstance(result.events[-1], Failed)
        assert harness.engine.has_failed


def test_one_requests_nan_reaches_no_other(tmp_path):
    def poison(model):
        model.model.embed_tokens.weight[299] = float("nan")

    folder, healthy = make_small(tmp_path, edit=poison), steered(prompt(3))
    with Harness(folder, backend="hpu", dtype="float32", **SMALL) as harness:
        expected = harness.run(healthy)
        beside, poisoned = harness.run(healthy, job([299] * 31))
        assert_close([beside, *harness.run(healthy, healthy)], expected * 3, 1e-6)
    assert isinstance(poisoned.events[-1], Failed)


@pytest.mark.parametrize("variant", ["gemma4_shared_kv", "gpt_oss", "deepseek_v3", "llama4_scout"])
def test_static_shapes_match_the_definitions_as_windows_move_on(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.backends.hpu.attention._MOST_SCORES", 10_000)
    folder = make_variant(tmp_path, variant)
    jobs = [steered(prompt(150), 16), *mixed_load()]
    settings = {"dtype": "float32", "max_model_len": 192, "max_num_batched_tokens": 50}
    with Harness(folder, backend="torch", **settings) as harness:
        expected = harness.run(*jobs)
    with Harness(folder, backend="hpu", **settings) as harness:
        assert_close(harness.run(*jobs), expected, 1e-4)


@pytest.mark.parametrize("weighs_inputs", [False, True])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("kind", get_args(ActivationKind))
def test_static_experts_with_biases_match_their_definition(kind, is_gated, weighs_inputs):
    def stack(inputs, outputs, is_gated=False):
        data = Linear(torch.randn(5 * outputs, inputs), torch.randn(5 * outputs))
        return Matrix(
            inputs=inputs, outputs=outputs, layouts=(), count=5, is_gated=is_gated, data=data
        )

    torch.manual_seed(0)
    spec = ExpertsSpec(
        up=stack(6, 8, is_gated),
        down=stack(4 if is_gated else 8, 6),
        activation=Activation(kind),
        weighs_inputs=weighs_inputs,
    )
    x, onto, best = torch.randn(7, 6), torch.randn(7, 6), torch.rand(7, 5).topk(2)
    arguments = (None, x, Routing(best.indices, best.values), spec, onto, 0.5)
    found = hpu.StaticBackend.kernels.find(experts)(*arguments)
    torch.testing.assert_close(found, experts.definition(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "held"), [*((each, 5) for each in get_args(ActivationKind)), ("silu", 4), ("silu", 1)]
)
def test_the_bridges_experts_match_their_definition_where_they_fit(kind, held):
    """Holding fewer than five, it is a rank whose tokens also choose other ranks' experts."""

    def stack(inputs, outputs, is_gated=False):
        data = Linear(torch.randn(held * outputs, inputs))
        return Matrix(
            inputs=inputs, outputs=outputs, layouts=(), count=held, is_gated=is_gated, data=data
        )

    torch.manual_seed(0)
    spec = ExpertsSpec(up=stack(6, 8, True), down=stack(4, 6), activation=Activation(kind))
    x, onto, best = torch.randn(7, 6), torch.randn(7, 6), torch.randn(7, 5).topk(3)
    routing = Routing(best.indices.clamp(max=held), best.values * (best.indices < held))
    shares = torch.zeros(7, 5).scatter(1, best.indices, best.values)[:, :held]
    every = Routing(torch.arange(held).expand(7, -1), shares)
    expected = experts.definition(None, x, every, spec, onto, 0.5)
    fuse_if_possible(spec)
    assert isinstance(spec.up.data, SplitStack) == (kind in ("silu", "gelu"))
    found = hpu.StaticBackend.kernels.find(experts)(None, x, routing, spec, onto, 0.5)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_first_gaudi_runs_every_expert(tmp_path, monkeypatch):
    card = Gaudi(256 * MB, is_lazy=True, name="GAUDI").install(monkeypatch)
    folder = make_small(tmp_path, "mixtral", num_hidden_layers=1)
    on_gaudi(folder, slots=1, max_model_len=2, max_num_batched_tokens=1)
    assert "bmm" in card.ran


def test_decoding_tells_large_scores_apart():
    """In bfloat16 both would round to 512, and the two values would get equal weights."""
    state = KvState(kv_heads=1, key_dim=2, value_dim=2)
    cache = StripCache(
        Device(), CacheLayout([state], partial(kv_bytes, torch.bfloat16)), 1, torch.bfloat16
    )
    zeros = torch.zeros(1, 2, dtype=torch.long)
    inputs = GroupInputs(
        written=zeros, listed=zeros[:, :1], starts=zeros[0, :1], owners=zeros[0, :1]
    )
    keys, values = torch.tensor([[[[512, 0]], [[512, 2]]], [[[1, 0]], [[0, 1]]]]).bfloat16()
    GroupAttention(cache, inputs, torch.arange(2)).store(state, keys, values)
    decoding = FlatAttention(cache, inputs, torch.tensor([1]), window=None, dtype=torch.bfloat16)
    spec = AttentionSpec(state=state, heads=1, scale=1.0)
    found = decoding.attend(spec, torch.ones(1, 1, 2).bfloat16(), None, None)
    torch.testing.assert_close(found[0, 0], torch.tensor([0.0, 2]).softmax(0).bfloat16())


def test_drafts_are_verified_with_static_shapes(small):
    repeating = job(prompt(20), 30, logit_bias=dict.fromkeys([10, 11], 50))
    with Harness(small, backend="torch", dtype="float32") as harness:
        expected = harness.run(repeating)
    with Harness(small, backend="hpu", dtype="float32", speculation="ngram") as harness:
        assert_close(harness.run(repeating), expected, 1e-4)
        assert harness.engine.stats().accepted_draft_tokens > 0


@pytest.mark.slow
def test_hotslot_check_runs_on_the_card(tiny, monkeypatch, capsys):
    Gaudi(2048 * MB, is_lazy=True).install(monkeypatch)
    monkeypatch.setattr("llm.check.card_limits._MOST_BYTES", MB)
    assert check(EngineSettings(model=str(tiny), device="hpu"))
    assert "GAUDI2, lazy mode" in capsys.readouterr().out


def test_the_trial_generation_captures_nothing_and_changes_no_answer(card, small):
    harness = on_gaudi(small, **FEW_SHAPES)
    before = harness.engine.stats()
    try_generating(harness.engine.core.runner)
    assert harness.engine.stats() == before
    with harness:
        assert_close(harness.run(*mixed_load()), reference(small), 2 * rounding_error(small))
