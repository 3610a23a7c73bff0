"""The `cuda` back end whole, with a stand-in for `torch.cuda` and Triton's interpreter."""

from unittest.mock import create_autospec

import pytest

from llm.layers.decoder import Decoder
from llm.runner.graphs.buckets import Bucket
from tests.support.cards.nvidia import Nvidia
from tests.support.cards.workload import prompt
from tests.support.engine import Harness, assert_close, job

JOBS = [job(prompt(20), 3), job(prompt(2, 1), 3, temperature=0.8, top_k=5, seed=1)]


def on_nvidia(folder, **settings):
    sizes = {"slots": 2, "max_model_len": 64, "max_num_batched_tokens": 16}
    return Harness(folder, device="auto", dtype="float32", **sizes | settings)


def captured(harness):
    return sorted(bucket.tokens for bucket in harness.engine.core.runner.dispatcher.store.graphs)


def test_graphs_in_one_pool_give_the_references_answers(small, monkeypatch):
    with Harness(small, backend="torch", dtype="float32") as harness:
        expected = harness.run(*JOBS)
    card = Nvidia().install(monkeypatch)
    with on_nvidia(small, max_graph_capture_tokens=16) as harness:
        forward = create_autospec(Decoder.forward, side_effect=Decoder.forward)
        monkeypatch.setattr(Decoder, "forward", forward)
        assert_close(harness.run(*JOBS), expected, 1e-4)
        assert harness.steps("prefill") == {"replay": 2, "bypass": 1, "eager": 0}
        assert forward.call_count == 1
        [pool] = card.pools
        assert (pool.graphs, pool.nbytes) == (5, harness.engine.stats().graph_bytes)
    # The next step is under way before the host waits for this one's tokens.
    assert "record replay wait" in " ".join(card.calls)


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


def test_a_failed_capture_leaves_no_memory_or_stream(small, monkeypatch, no_kernels, caplog):
    card = Nvidia(largest_graph=1 << 20).install(monkeypatch)
    harness = on_nvidia(small, max_model_len=1024, max_num_batched_tokens=256)
    assert f"No graph for {Bucket(256)}, so eager: CUDA out of memory" in caplog.text
    assert 1 in captured(harness)
    assert card.memory_reserved() == harness.engine.stats().graph_bytes <= 1 << 20
    assert card.current == "default"
