"""A step that starts before the last one's tokens are read changes no answer."""

from dataclasses import replace

import numpy as np
import pytest

from llm.backends.reference import TorchBackend
from llm.frontend.events import Finished
from llm.step import PAGE_TOKENS, PENDING
from tests.support.engine import Harness, assert_close, job, random_prompt

JOBS = [
    job(random_prompt(30), 40),
    job(random_prompt(3, 1), 1),
    job(random_prompt(62, 2), 25, temperature=0.9, seed=1, repetition_penalty=1.3, logprobs=2),
    job(random_prompt(5, 3), 30, logit_bias={7: 99}, min_tokens=6, end_tokens=frozenset([7])),
]
SETTINGS = {"backend": "torch", "dtype": "float32"}


def run_ahead(harness):
    runner = harness.engine.core.runner
    runner.traits = replace(runner.traits, runs_ahead=True)


@pytest.fixture
def steps_ahead(monkeypatch):
    """Teaches the reference back end to run ahead, since Triton's interpreter is slow."""
    run_eager, steps = TorchBackend.run_eager, []

    def run(self, batch):
        tokens = self._slots.tokens
        if pending := [
            (c.slot, c.start) for c in batch.chunks if tokens[c.slot, c.start] == PENDING
        ]:
            steps.append(batch)
        for slot, start in pending:
            tokens[slot, start] = self._sampler.latest[slot]
        return run_eager(self, batch)

    monkeypatch.setattr(TorchBackend, "run_eager", run)
    return steps


@pytest.mark.parametrize("pages", [64, 4])
def test_as_requests_join_end_early_and_are_preempted(tiny, steps_ahead, pages):
    with Harness(tiny, **SETTINGS) as harness:
        expected = harness.run(*JOBS)
    assert not steps_ahead
    size = {"kv_cache_memory_bytes": pages * harness.backend.cache_layout.page_bytes}
    with Harness(tiny, **SETTINGS, **size, max_model_len=4 * PAGE_TOKENS) as harness:
        run_ahead(harness)
        assert_close(harness.run(*JOBS), expected, 1e-4)
        stats = harness.engine.stats()
    assert len(steps_ahead) > 20
    assert any(chunk.is_prompt for batch in steps_ahead for chunk in batch.chunks)
    assert (stats.preemptions > 0, stats.pages_used) == (pages == 4, 0)


def test_a_slot_that_is_reused_or_paused_takes_nothing_from_the_step_ahead(tiny, steps_ahead):
    with Harness(tiny, **SETTINGS) as harness:
        [expected] = harness.run(JOBS[0])
    harness, events = Harness(tiny, **SETTINGS), []
    core, context = harness.engine.core, harness.contexts[0]
    run_ahead(harness)
    prepare = context._prepare_draw
    core.begin(context, JOBS[2], events.extend)
    core.step()
    core.end(0)
    harness._results.clear()
    core.begin(context, JOBS[0], events.extend)
    context._prepare_draw = lambda: setattr(context.sequence, "paused", True)
    while core.step():
        pass
    assert context.sequence.generated == 1
    context._prepare_draw, context.sequence.paused = prepare, False
    while core.step():
        pass
    assert isinstance(core.outbox[-1][1][-1], Finished)
    np.testing.assert_allclose(harness._results[0].logits, expected.logits, atol=1e-4)
