"""What a step's sampling asks of an NVIDIA card, on the stand-in."""

from collections import Counter

import pytest
import torch

from llm.frontend.events import Finished
from llm.frontend.grammar.compiler import GrammarSource
from llm.frontend.request import Constraint
from llm.frontend.syntax.formats import ReplySyntax
from llm.runner.sampling.penalties import penalty_settings
from llm.step import Chunk, SamplePlan, SampleRequest, StepPlan
from tests.support.cards.nvidia import Nvidia
from tests.support.cards.workload import prompt
from tests.support.engine import Harness, job

# Without kernels the results are garbage, and NumPy warns of that.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = 256


def test_a_step_of_256_rows_is_two_replays_and_one_small_copy_to_the_host(small, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    card = Nvidia().install(monkeypatch)
    sizes = {"slots": ROWS, "max_model_len": 32, "max_num_batched_tokens": ROWS}
    harness = Harness(small, device="auto", dtype="float32", **sizes)
    runner, device, copied = harness.engine.core.runner, harness.model.device, []
    del harness.backend.sample  # The harness would read each row of logits.
    runner.slots.sampling[:] = (0.8, 0.9, 0.01, 50, 0.5, False)
    runner.slots.top_logprobs[:] = 20
    settings = penalty_settings(job(prompt(9), repetition_penalty=1.1, frequency_penalty=0.2))
    plan = StepPlan([Chunk(slot, 9, 1, 1, is_prompt=False) for slot in range(ROWS)], [])
    runner.step(plan, SamplePlan(penalties=dict.fromkeys(range(ROWS), settings)))

    def download(values, download=device.download):
        copied.append(values.nbytes)
        return download(values)

    def counts():
        card.counts.clear()
        runner.step(None, SamplePlan([SampleRequest(slot, slot) for slot in range(ROWS)]), plan)
        return card.counts

    monkeypatch.setattr(device, "download", download)
    assert counts() == Counter(upload=2, replay=2, download=1, wait=1)
    runner.slots.allow_only(7, 7)
    assert counts() == Counter(upload=3, replay=2, download=1, wait=1)
    # For each row: the token, its rank, and 20 more tokens, each with a second number.
    assert copied == [ROWS * 22 * 2 * torch.float32.itemsize] * 2


@pytest.mark.parametrize("eagerness", [0, 1])
def test_mixed_steps_with_penalties_grammars_and_logprobs_run_ahead(small, monkeypatch, eagerness):
    penalized = {"logit_bias": {7: 6}, "frequency_penalty": 4, "logprobs": 2}
    sampled = {"temperature": 0.8, "top_p": 0.7, "seed": 1, "echo": "", "prompt_logprobs": 1}
    with Harness(small, backend="torch", dtype="float32") as harness:
        # No two of its masks share a token, so one that comes a step late shows.
        source = GrammarSource(ReplySyntax(), Constraint("regex", "[0-9][a-z][A-Z]", "regex"))
        grammar = harness.model.jobs.grammars.compile(source).result()
        rounds = [
            [job(prompt(2), 5, repetition_penalty=2, **penalized), job(prompt(5, 1), 2, **sampled)],
            # The first slot is used again, and must forget how often it has drawn the token 7.
            [job(prompt(1), 3, **penalized), job(prompt(1, 1), 3, grammar=grammar, logprobs=0)],
        ]
        expected = [harness.run(*jobs) for jobs in rounds]
    assert expected[0][0].tokens[0] == expected[1][0].tokens[0] == 7
    assert len(expected[1][1].tokens) == 3
    card = Nvidia(eagerness=eagerness).install(monkeypatch)
    card.runs_kernels = False
    sizes = {"slots": 2, "max_model_len": 32, "max_num_batched_tokens": 4}
    harness = Harness(small, device="auto", dtype="float32", **sizes)
    card.runs_kernels = True
    del harness.backend.sample  # The harness would wait for each row of logits.
    for context in harness.contexts:
        del context.accept
    with harness:
        for jobs, references in zip(rounds, expected, strict=True):
            card.counts.clear()
            card.calls.clear()
            for result, reference in zip(harness.run(*jobs), references, strict=True):
                assert isinstance(result.events[-1], Finished)
                (tokens, logprobs), wanted = scored(result), scored(reference)
                assert tokens == wanted[0]
                assert logprobs == pytest.approx(wanted[1], abs=1e-4)
            steps = harness.step_chunks
            assert any(len({chunk.is_prompt for chunk in chunks}) == 2 for chunks in steps)
            # Each step but the first was queued before the wait for the one before it.
            assert " ".join(card.calls).count("replay record replay wait") == len(steps) - 1
            assert card.counts["download"] == card.counts["wait"] == len(steps)


def scored(result):
    """The reply's text, and every token that has a logprob, with those logprobs."""
    events = result.events
    places = [each for event in events for each in getattr(event, "logprobs", ())]
    candidates = [each for place in places for each in (place.chosen, *place.likeliest)]
    assert candidates
    pieces = [event.pieces for event in events if hasattr(event, "pieces")]
    return (pieces, [each.token for each in candidates]), [each.logprob for each in candidates]
