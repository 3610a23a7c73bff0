import queue

import numpy as np
import pytest

from llm.errors import UnavailableError
from llm.frontend.events import Failed, Finished
from tests.support.engine import DEADLINE, Harness, job, random_prompt
from tests.support.kernels import BUILDS
from tests.support.models import make_small

POISON = 5


def poison(model):
    model.model.embed_tokens.weight[POISON] = float("nan")


def fail(*_):
    raise MemoryError("no room")


@pytest.mark.parametrize("build", BUILDS)
def test_nans_fail_their_own_request_and_do_not_linger_in_pages(build, tmp_path):
    healthy = job(random_prompt(3), 20)
    with Harness(make_small(tmp_path, edit=poison), build) as harness:
        [expected] = harness.run(healthy)
        beside, poisoned = harness.run(healthy, job([POISON] * 31))
        after = harness.run(healthy, healthy)
    assert isinstance(poisoned.events[-1], Failed)
    assert all(result.same_as(expected) for result in (beside, *after))


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(tiny, monkeypatch):
    with Harness(tiny, max_graph_capture_tokens=0) as harness:
        with monkeypatch.context() as patch:
            patch.setattr(harness.backend, "run_eager", fail)
            [failed] = harness.run(job(random_prompt(40)))
        [result] = harness.run(job(random_prompt(40)))
    assert isinstance(failed.events[-1], Failed)
    assert isinstance(result.events[-1], Finished)
    assert result.usage.cached_tokens == 0


def test_a_dead_engine_fails_open_requests_and_refuses_new_ones(tiny, monkeypatch):
    with Harness(tiny) as harness:
        monkeypatch.setattr(harness.engine.core.scheduler, "schedule", fail)
        [result] = harness.run(job([6]))
        assert isinstance(result.events[-1], Failed)
        assert harness.engine.has_failed
        with pytest.raises(UnavailableError):
            harness.run(job([6]))


def test_a_step_that_nobody_waits_for_is_cut_short_and_caches_nothing(tiny):
    long_job, heard = job(random_prompt(100)), []
    with Harness(tiny) as harness:
        [expected] = harness.run(long_job)
    with Harness(tiny, enforce_eager=True) as harness:
        run_eager, wrote_logits = harness.backend.run_eager, queue.SimpleQueue()

        def leave_during_the_step(batch):
            harness.backend.run_eager = run_eager
            harness.engine.withdraw(harness.contexts[1])
            logits = run_eager(batch)
            wrote_logits.put(logits.any())
            return logits

        harness.backend.run_eager = leave_during_the_step
        harness.engine.submit(harness.contexts[1], long_job, heard.extend)
        assert not wrote_logits.get(timeout=DEADLINE)
        [result] = harness.run(long_job)
    assert heard == []
    assert result.usage.cached_tokens == 0
    assert result.same_as(expected)


def test_a_short_prompt_cuts_a_long_ones_step_short_once(tiny):
    jobs = [job(random_prompt(700), 1), job(random_prompt(10, 1), 1)]
    with Harness(tiny, max_num_batched_tokens=600, enforce_eager=True) as harness:
        harness.engine.core.scheduler.pacer.observe = lambda *_: None  # Chunks stay small.
        harness.run(*jobs, joins_in_first_step=True)
    cut, second, *rest = harness.step_chunks
    assert [(chunk.slot, chunk.length) for chunk in cut] == [(0, 600)]
    assert [(chunk.slot, chunk.start) for chunk in second] == [(1, 0), (0, 0)]
    assert sum(chunk.length for chunks in (second, *rest) for chunk in chunks) == 710


def test_only_a_step_without_progress_is_a_hang(tiny):
    with Harness(tiny, enforce_eager=True) as harness:
        engine, run, failures = harness.engine, harness.backend._pool.run, []

        def watched(*arguments):
            for _ in range(2):
                engine.watch(seconds=2)
            run(*arguments)
            failures.append(engine.has_failed)

        harness.backend._pool.run = watched
        try:
            harness.run(job(random_prompt(40), 1))
            assert len(failures) > 10
            assert not any(failures)
            harness.backend._pool.run = lambda *_: engine.watch(seconds=2)
            [result] = harness.run(job(random_prompt(40), 1))
        finally:
            del harness.backend._pool.run
    assert engine.has_hung
    assert isinstance(result.events[0], Failed)


def test_the_torch_back_end_batches_and_chunks(tiny):
    jobs = [job(random_prompt(70)), job(random_prompt(9), temperature=0.3, top_k=3, seed=1)]
    with Harness(tiny, backend="torch", dtype="float32", max_num_batched_tokens=50) as harness:
        batched = harness.run(*jobs)
        assert harness.steps("prefill") == {"replay": 0, "bypass": 0, "eager": 3}
    with Harness(tiny, backend="torch", dtype="float32") as harness:
        for each, result in zip(jobs, batched, strict=True):
            [alone] = harness.run(each)
            assert alone.tokens == result.tokens
            np.testing.assert_allclose(alone.logits, result.logits, atol=1e-3)
