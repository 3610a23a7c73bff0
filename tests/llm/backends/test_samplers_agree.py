"""The sampling ops' definitions and their Triton kernels, against the `cpu` back end's sampler."""

from unittest import mock

import numpy as np
import pytest
import torch

from llm.backends.cpu import memory
from llm.backends.cpu import sampler as cpu
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.cuda.sampler import KernelSampler
from llm.backends.device import Device
from llm.backends.hpu.device import GaudiCard
from llm.backends.tensors.sampler import Sampler
from llm.engine.context import random_draw
from llm.runner.sampling.penalties import penalty_settings
from llm.step import NO_TOKEN, Draft, SamplePlan, SampleRequest, ScoreRequest, SlotTable
from tests.support.cards.gaudi import Gaudi, HPUGraph
from tests.support.engine import job
from tests.support.kernels import BUILDS, kernels_for

# The interpreter's NumPy warns of infinities that the kernels mean to have.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VOCAB = 4096 + 903  # Two of the kernels' blocks, and a partial word of a mask.
FAVOURITES = [3, 700, 4095, 4096, VOCAB - 1]
POSITIONS = 4
JOBS = [
    job([3], repetition_penalty=3, logprobs=0),
    job([1], presence_penalty=0.7, frequency_penalty=0.6, temperature=0.3, top_k=4, logprobs=20),
    job([1], logit_bias={9: 40, 8: 30}, min_tokens=2, end_tokens=frozenset([9])),
    job([1], temperature=3, top_p=0.8, top_k=3000, seed=1),
    job([1], temperature=1.5, min_p=0.01, seed=2, logprobs=3),
    job([1], temperature=0.9, top_p=0.9, seed=3),
]
MASKED = len(JOBS) - 1


def random_logits():
    """[slot, position, token]. They are rounded as a card's are, so many tie."""
    values = 2 * np.random.default_rng(0).standard_normal((len(JOBS), POSITIONS, VOCAB))
    values[..., FAVOURITES] = values[..., FAVOURITES] / 4 + 11
    return torch.tensor(values).bfloat16().float().numpy()


LOGITS = random_logits()


class Rig:
    def __init__(self, kind):
        self.slots = slots = SlotTable(len(JOBS), 32, VOCAB)
        padded = memory.reserve(4 * 32 * 5120).view(np.float32).reshape(32, -1)
        self._logits = padded[:, :VOCAB]
        if kind == "cpu":
            library = kernels_for(BUILDS[0])
            self._sample = cpu.Sampler(library, ThreadPool(library, 1), self._logits, slots).sample
        elif kind == "gaudi":
            self._sample = self._prepare_gaudi()
        else:
            kind = KernelSampler if kind == "triton" else Sampler
            self.sampler = kind(Device(), slots, VOCAB, has_static_shapes=False)
            self._sample = lambda plan: self.sampler.start(torch.from_numpy(self._logits), plan)()
        for slot, each in enumerate(JOBS):
            slots.sampling[slot] = (each.temperature, each.top_p, each.min_p, each.top_k, 0, 0)
            slots.top_logprobs[slot] = -1 if each.logprobs is None else each.logprobs
        slots.set_mask(MASKED, b"\x41" * slots.masks.shape[1])
        self._sample(SamplePlan(penalties=dict(enumerate(map(penalty_settings, JOBS)))))

    def sample(self, logits, plan, positions=()):
        self._logits[: len(logits)] = logits
        for slot, position in enumerate(positions):
            self.slots.sampling["draw"][slot] = draw(slot, position)
        return self._sample(plan)

    def _prepare_gaudi(self):
        device = GaudiCard()
        is_compiled = device.graphs == "compiled"
        self.slots.max_logits = 4 if is_compiled else 12  # Every padded size is prepared.
        sampler = Sampler(device, self.slots, VOCAB, has_static_shapes=True)
        logits = device.zeros(self._logits.shape, torch.float32)
        if is_compiled:
            sampler.compile_filters()
        sampler.prepare(logits, 0 if is_compiled else float("inf"))
        return lambda plan: sampler.start(device.stage(logits, self._logits.copy()), plan)()


def draw(slot, position):
    return random_draw(JOBS[slot].seed, 0, position)


@pytest.fixture(scope="module")
def expected():
    """Each position's result, sampled one by one on `cpu`."""
    rig, plan = Rig("cpu"), SamplePlan([SampleRequest(slot, slot) for slot in range(len(JOBS))])
    return [rig.sample(LOGITS[:, at], plan, [at] * len(JOBS)) for at in range(POSITIONS)]


def assert_same_scores(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token, ours.rank) == (theirs.token, theirs.rank)
        assert ours.likeliest == theirs.likeliest
        assert [ours.logprob, *ours.likeliest_logprobs] == pytest.approx(
            [theirs.logprob, *theirs.likeliest_logprobs], abs=1e-5
        )


def test_the_settings_steer_these_replies(expected):
    replies = np.array([each.tokens for each in expected]).T.tolist()
    assert replies[0] != LOGITS[0].argmax(-1).tolist()
    assert replies[2] == [8, 8, 9, 9]
    assert not set(replies[3]) <= set(FAVOURITES)
    assert all(token % 8 in (0, 6) for token in replies[MASKED])


@pytest.mark.parametrize("kind", ["definitions", "triton"])
def test_drafts_give_the_tokens_and_logprobs_of_single_steps(kind, expected):
    """A guess after a miss is right again, yet neither stands nor counts for the penalties."""
    rig, right_guesses = Rig(kind), {0: 2, 1: 1, 2: 2, 3: 0}
    samples, drafts, rows = [], {}, []
    for slot in range(len(JOBS)):
        samples.append(SampleRequest(len(rows), slot))
        if slot in right_guesses:
            guesses = [each.tokens[slot] for each in expected[: POSITIONS - 1]]
            guesses[right_guesses[slot]] = 5
            drafts[slot] = Draft(guesses, [draw(slot, at) for at in range(1, POSITIONS)])
        rows += list(LOGITS[slot, : POSITIONS if slot in drafts else 1])
    result = rig.sample(rows, SamplePlan(samples, drafts), [0] * len(JOBS))
    assert result.tokens == expected[0].tokens
    logprobs = result.logprobs_by_slot()
    assert logprobs.keys() == expected[0].logprobs_by_slot().keys()
    positions = [1 + right_guesses.get(slot, 0) for slot in range(len(JOBS))]
    for slot, end in enumerate(positions):
        assert result.accepted.get(slot, []) == [each.tokens[slot] for each in expected[1:end]]
        if slot in logprobs:
            wanted = [each.logprobs_by_slot()[slot][0] for each in expected[:end]]
            assert_same_scores(logprobs[slot], wanted)

    samples = [SampleRequest(slot, slot) for slot in range(len(JOBS))]
    rows = [LOGITS[slot, at] for slot, at in enumerate(positions)]
    result = rig.sample(rows, SamplePlan(samples), positions)
    assert result.tokens == [expected[at].tokens[slot] for slot, at in enumerate(positions)]
    assert rig.sampler.latest[:-1].tolist() == result.tokens


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_gaudis_graphs_give_the_same_tokens_and_compile_nothing_later(is_lazy, monkeypatch):
    def results(rig):
        rig.slots.top_logprobs[4] = -1
        for at in range(POSITIONS):
            # Top-p alone, then every op with a row of padding, and then no filter.
            for slots, is_masked in (([4, 5], False), ([1, 3, 5], True), ([0, 2], False)):
                rig.slots.sampling["is_masked"][MASKED] = is_masked
                plan = SamplePlan([SampleRequest(slot, slot) for slot in slots])
                yield rig.sample(LOGITS[:, at], plan, [at] * len(JOBS))

    card = Gaudi(1 << 30, is_lazy).install(monkeypatch)
    torch.compiler.reset()
    rig = Rig("gaudi")
    prepared = (set(card.programs), card.compilations)
    with mock.patch.object(HPUGraph, "replay", autospec=True, side_effect=HPUGraph.replay) as spy:
        for found, expected in zip(results(rig), results(Rig("cpu")), strict=True):
            assert found.tokens == expected.tokens
            for slot, scores in expected.logprobs_by_slot().items():
                assert_same_scores(found.logprobs_by_slot()[slot], scores)
    assert (card.programs, card.compilations) == prepared
    if is_lazy:
        lengths = [len(call.args[0].tape.steps) for call in spy.call_args_list]
        assert len(lengths) == 2 * POSITIONS
        assert lengths[0] < lengths[1] / 2
        card.ran.clear()
        rig.sample(LOGITS[0], SamplePlan([SampleRequest(0, 4)]))
        assert "argmax" in card.ran
        assert "index_put_" not in card.ran
    else:
        assert card.compilations == 2 * 3  # Each filter, for 1, 2 and 4 rows.


def test_the_tokens_of_edited_rows_count_for_the_penalties():
    def row_after_a_draw(rig):
        requests = [SampleRequest(0, 1)]
        rig.sample(LOGITS[1], SamplePlan(requests, edited=[LOGITS[1, 0].copy()]))
        return rig.sample(LOGITS[1], SamplePlan(reads=requests)).rows[0]

    found = row_after_a_draw(Rig("definitions"))
    assert np.count_nonzero(found != LOGITS[1, 0]) == 1
    np.testing.assert_allclose(found, row_after_a_draw(Rig("cpu")), rtol=1e-6)


@pytest.mark.parametrize("kind", ["definitions", "triton"])
def test_reads_edits_and_prompt_scores(kind):
    def results(rig):
        requests = [SampleRequest(2, 0), SampleRequest(0, 2)]
        rows = [row.copy() for row in rig.sample(LOGITS[0], SamplePlan(reads=requests)).rows]
        edited = [-rows[0], np.where(np.arange(VOCAB) == 4500, np.float32("nan"), rows[1])]
        scores = [ScoreRequest(1, VOCAB - 2, 2), ScoreRequest(3, 0, 0)]
        return rows, rig.sample(LOGITS[0], SamplePlan(requests, scores=scores, edited=edited))

    (rows, found), (expected_rows, expected) = results(Rig(kind)), results(Rig("cpu"))
    np.testing.assert_allclose(rows, expected_rows, rtol=1e-6)
    assert found.tokens == expected.tokens == [rows[0].argmin(), NO_TOKEN]
    assert_same_scores(found.logprobs_by_slot()[0], expected.logprobs_by_slot()[0])
    assert_same_scores(found.scores.unpack(), expected.scores.unpack())


@pytest.mark.parametrize(
    ("spread", "temperature", "top_p", "top_k"),
    [(0.5, 2, 0.999, VOCAB), (9, 1, 1, 4000), (3, 1e-5, 1, 900), (3, 1, 1e-9, 2), (0, 1, 0.5, 7)],
)
def test_the_kernels_keep_the_definitions_tokens_at_the_extremes(spread, temperature, top_p, top_k):
    def tokens(rig):
        rig.slots.top_logprobs[:] = -1
        for slot, at in ((3, 0.37), (4, 1 - 2**-53)):
            rig.slots.sampling[slot] = (temperature, top_p, 0, top_k, at, 0)
        return rig.sample([row], SamplePlan([SampleRequest(0, 3), SampleRequest(0, 4)])).tokens

    row = spread * np.random.default_rng(1).standard_normal(VOCAB, np.float32)
    found, expected = tokens(Rig("triton")), tokens(Rig("definitions"))
    assert found[0] == expected[0]
    # Where the last weights vanish in a rounded sum, any kept token after them will do.
    assert found[1] >= expected[1]
    assert np.count_nonzero(row > row[found[1]]) < top_k
