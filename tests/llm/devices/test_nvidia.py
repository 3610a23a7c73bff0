"""The `cuda` back end whole, with a stand-in for `torch.cuda` and Triton's interpreter."""

from unittest.mock import create_autospec

import pytest

from llm.engine.proposers.ngram import NgramProposer
from llm.engine.trial import try_generating
from llm.layers.decoder import Decoder
from llm.runner.graphs.buckets import ALL_LOGITS, Bucket
from llm.step import Chunk, StepPlan
from tests.support.cards.nvidia import Nvidia
from tests.support.cards.workload import prompt
from tests.support.engine import Harness, assert_close, job
from tests.support.families import VARIANTS
from tests.support.models import make_small

# Padding rows hold whatever was in memory, and the interpreter's NumPy warns of that.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Pages, a convolution's inputs and a scan's matrix, as few as the interpreter can be given.
EVERY_STATE = VARIANTS["granite_4_mamba_groups"] | {
    "mamba_expand": 1,
    "hidden_size": 30,
    "head_dim": 6,
    "mamba_n_heads": 1,
    "mamba_d_head": 30,
    "mamba_n_groups": 1,
}
STATE_KINDS = ["qwen3_5_moe", "gemma4_shared_kv", "gpt_oss", "deepseek_v3", "lfm2", "nemotron_3"]
JOBS = [job(prompt(20), 3), job(prompt(2, 1), 3, temperature=0.8, top_k=5, seed=1)]


def on_nvidia(folder, **settings):
    sizes = {"slots": 2, "max_model_len": 64, "max_num_batched_tokens": 16}
    return Harness(folder, device="auto", dtype="float32", **sizes | settings)


def captured(harness):
    graphs = harness.engine.core.runner.dispatcher.store.graphs
    return sorted(bucket.tokens for bucket in graphs if bucket.logits == ALL_LOGITS)


@pytest.mark.parametrize("eagerness", [0, pytest.param(0.3, marks=pytest.mark.slow)])
def test_graphs_in_one_pool_give_the_references_answers(small, eagerness, monkeypatch):
    with Harness(small, backend="torch", dtype="float32") as harness:
        expected = harness.run(*JOBS)
    card = Nvidia(eagerness=eagerness).install(monkeypatch)
    with on_nvidia(small, max_graph_capture_tokens=8) as harness:
        forward = create_autospec(Decoder.forward, side_effect=Decoder.forward)
        monkeypatch.setattr(Decoder, "forward", forward)
        assert_close(harness.run(*JOBS), expected, 1e-4)
        # The first prompt's 16 tokens bypass. Its last 4 replay, though they have a context.
        assert harness.steps("prefill") == {"replay": 2, "bypass": 1, "eager": 0}
        assert forward.call_count == 1
        [pool] = card.pools
        # Five for the model, and five for sampling.
        assert (pool.graphs, pool.nbytes) == (10, harness.engine.stats().graph_bytes)
    # The next step is under way before the host waits for this one's tokens.
    assert "record replay wait" in " ".join(card.calls)


@pytest.mark.parametrize(
    "name", ["biases", *(pytest.param(name, marks=pytest.mark.slow) for name in STATE_KINDS)]
)
def test_the_definitions_run_on_a_card_too(name, tmp_path, monkeypatch):
    folder = make_small(tmp_path, **VARIANTS[name])
    with Harness(folder, backend="torch", dtype="float32") as harness:
        expected = harness.run(JOBS[1])
    card = Nvidia(eagerness=0.1).install(monkeypatch)
    with on_nvidia(folder, backend="torch") as harness:
        assert_close(harness.run(JOBS[1]), expected, 1e-4)
    assert card.counts["launch"]


def started(folder, card, **settings):
    """Captures the graphs without the runs before them, which take the interpreter long."""
    card.runs_kernels = False
    harness = on_nvidia(folder, **settings)
    card.runs_kernels = True
    return harness


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(EVERY_STATE, id="small"),
        *(pytest.param(VARIANTS[name], id=name, marks=pytest.mark.slow) for name in STATE_KINDS),
    ],
)
def test_state_survives_a_prefix_hit_running_ahead_and_drafts(config, tmp_path, monkeypatch):
    folder = make_small(tmp_path, **config)
    # The second reply is all sevens, and its prompt suggests that a nine follows some of them.
    text = [*prompt(20), 3, 5, 6, 4, 7, 7, 7, 9, 3, 5, 6, 4, 8]
    first = job(text, 3, temperature=0)
    repeating = job([*text[:32], 7], 5, temperature=0, logit_bias={7: 100.0})
    with Harness(folder, backend="torch", dtype="float32") as harness:
        expected = [harness.run(each) for each in (first, repeating)]
    card = Nvidia().install(monkeypatch)
    with started(folder, card, max_graph_capture_tokens=64) as harness:
        assert_close(harness.run(first), expected[0], 1e-4)
        assert "record replay wait" in " ".join(card.calls)
        core = harness.engine.core
        core.scheduler.proposers = [NgramProposer()]  # Only now: it rules out running ahead.
        assert_close(results := harness.run(repeating), expected[1], 1e-4)
        assert results[0].usage.cached_tokens == 32
        assert 0 < core.accepted_draft_tokens < core.draft_tokens
        assert harness.steps("prefill")["eager"] == harness.steps("decode")["eager"] == 0


def test_a_llama_layer_decodes_in_ten_launches(tmp_path, monkeypatch):
    """Four matmuls, two norms, the activation, and three kernels for attention."""

    def launches(layers):
        folder = make_small(tmp_path / str(layers), num_hidden_layers=layers)
        harness = started(folder, Nvidia().install(monkeypatch), max_num_batched_tokens=2)
        graph = harness.engine.core.runner.dispatcher.store.graphs[Bucket(1)]
        return graph.recording.replay.__self__.launches

    assert launches(2) - launches(1) == 10


@pytest.fixture
def no_kernels(monkeypatch):
    """For tests of what is captured: the interpreter would take minutes."""
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)


def test_the_capture_limit_and_the_budget_bound_the_pool(small, monkeypatch, no_kernels):
    Nvidia().install(monkeypatch)
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 1024}
    limited = on_nvidia(small, **sizes, max_graph_capture_tokens=512)
    assert captured(limited) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512]
    budget = limited.engine.stats().graph_bytes // 2
    card = Nvidia().install(monkeypatch)
    budgeted = on_nvidia(small, **sizes, graph_memory_bytes=budget)
    assert captured(budgeted) == [1, 2, 4, 8, 16, 32, 64, 128, 192]
    assert card.memory_reserved() == budgeted.engine.stats().graph_bytes <= budget


def test_a_prompts_graph_leaves_the_other_rows_of_logits_alone(small, monkeypatch, no_kernels):
    Nvidia().install(monkeypatch)
    runner = on_nvidia(small, max_num_batched_tokens=32).engine.core.runner
    runner.backend._logits.fill_(7)
    logits = runner.dispatcher.run(StepPlan([Chunk(0, 0, 30, 1, True)], [])).cpu()
    assert runner.dispatcher.steps["prefill"]["replay"] == 1
    assert (logits == 7).all(1).tolist() == [False] * 16 + [True] * (len(logits) - 16)


def test_a_failed_capture_leaves_no_memory_or_stream(small, monkeypatch, no_kernels, caplog):
    card = Nvidia(largest_graph=1 << 20).install(monkeypatch)
    harness = on_nvidia(small, max_model_len=1024, max_num_batched_tokens=256)
    assert f"No graph for {Bucket(256)}, so eager: CUDA out of memory" in caplog.text
    assert 1 in captured(harness)
    assert card.memory_reserved() == harness.engine.stats().graph_bytes <= 1 << 20
    assert card.current_stream() is card.default_stream()


def test_the_trial_generation_counts_no_step_and_changes_no_answer(small, monkeypatch):
    with Harness(small, backend="torch", dtype="float32") as harness:
        expected = harness.run(JOBS[1])
    Nvidia().install(monkeypatch)
    harness = on_nvidia(small, enforce_eager=True)
    try_generating(harness.engine.core.runner)
    assert not any([*harness.steps("prefill").values(), *harness.steps("decode").values()])
    with harness:
        assert_close(harness.run(JOBS[1]), expected, 1e-4)
