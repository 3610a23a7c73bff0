"""The C sampler and the one in torch, against transformers' filters."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llm.check.stepper import Stepper
from llm.engine.context import random_draw
from llm.step import NO_TOKEN, SamplePlan, SampleRequest
from tests.support.kernels import BUILDS
from tests.support.logits import open_runner
from tests.support.models import make_small

VOCAB = 4099  # The C sampler sums it in several runs, and it ends in a partial vector.
FILTERS = [  # temperature, top_p, min_p, top_k
    (0, 1, 0, VOCAB),
    (1, 1, 0, VOCAB),
    (0.7, 0.9, 0, VOCAB),
    (2, 0.999, 0, VOCAB),
    (1, 1, 0, 40),
    (1.5, 0.8, 0, 20),
    (1, 1, 0.05, VOCAB),
    (1, 1e-9, 1, 2),
    (1e-5, 1, 0, 900),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_small(tmp_path_factory.mktemp("sampling"), vocab_size=VOCAB, num_hidden_layers=1)


@pytest.fixture(scope="module", params=[*BUILDS, torch.float32], ids=str)
def sample(request, model):
    runner = open_runner(model, request.param, length=32)
    slots, stepper = runner.slots, Stepper(runner)
    stepper.begin(0, np.zeros(1, np.int32))
    stepper.execute(stepper.chunk(0, 1))

    def sample(values, filters, draw, allowed=None):
        slots.sampling[0] = (*filters, draw, False)
        if allowed:
            mask = sum(1 << token for token in allowed)
            slots.set_mask(0, mask.to_bytes(slots.masks.shape[1], "little"))
        [token] = runner.step(None, SamplePlan([SampleRequest(0, 0)], edited=[values])).tokens
        return token

    return sample


def probabilities(values, temperature, top_p, min_p, top_k):
    scores = torch.tensor(values, dtype=torch.float64)[None] / max(temperature, 1e-9)
    for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_a_draw_picks_its_place_in_the_filtered_distribution(sample, filters):
    rng = np.random.default_rng(0)
    for spread in (0.5, 3, 8):
        values = (spread * rng.standard_normal(VOCAB)).astype(np.float32)
        mass = probabilities(values, *filters)
        ends = mass.cumsum()
        for draw in (0, *rng.random(6), 1 - 2**-53):
            token = sample(values, filters, draw)
            assert mass[token] > 0
            assert ends[token] - mass[token] - 1e-4 <= draw <= ends[token] + 1e-4


def test_ties_and_the_last_token(sample):
    values = np.full(VOCAB, -50, np.float32)
    values[[9, VOCAB - 1]] = -1
    assert sample(values, FILTERS[0], 0.9) == 9
    assert [sample(values, (1, 0.1, 0, VOCAB), draw) for draw in (0.4, 0.6)] == [9, VOCAB - 1]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("count", [1, 3, 500])
def test_the_mask_comes_before_the_filters(sample, filters, count):
    rng = np.random.default_rng(count)
    values = (3 * rng.standard_normal(VOCAB)).astype(np.float32)
    allowed = {VOCAB - 1, *rng.choice(VOCAB, count - 1).tolist()}
    mass = probabilities(np.where(np.isin(range(VOCAB), [*allowed]), values, -np.inf), *filters)
    for draw in (0, 0.4, 1 - 2**-53):
        token = sample(values, filters, draw, allowed)
        assert token in allowed
        assert mass[:token].sum() - 1e-4 <= draw <= mass[: token + 1].sum() + 1e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 77, VOCAB - 1])
def test_logits_that_are_not_finite_give_no_token(sample, bad, at):
    values = np.zeros(VOCAB, np.float32)
    values[at] = bad
    assert {sample(values, filters, 0.5) for filters in FILTERS[:3]} == {NO_TOKEN}


@pytest.mark.parametrize("build", [BUILDS[0], torch.float32], ids=str)
def test_draws_are_uniform_and_depend_on_all_three_inputs(model, build):
    runner, tokens = open_runner(model, build, length=128, slots=100), []
    stepper = Stepper(runner)
    stepper.begin(0, np.zeros(1, np.int32))
    stepper.execute(stepper.chunk(0, 1))
    row = np.full(VOCAB, -99, np.float32)
    row[:3] = np.log([0.1, 0.2, 0.7])
    plan = SamplePlan([SampleRequest(0, slot) for slot in range(100)], edited=[row] * 100)
    for first in range(0, 3000, 100):
        for slot in range(100):
            runner.slots.sampling[slot] = (*FILTERS[1], random_draw(-5, 0, first + slot), False)
        tokens += runner.step(None, plan).tokens
    np.testing.assert_allclose(np.bincount(tokens) / 3000, [0.1, 0.2, 0.7], atol=0.025)
    assert len({random_draw(*key) for key in [(1, 1, 11), (11, 1, 1), (1, 11, 1), (1, 1, 1)]}) == 4


def test_a_seed_keeps_its_draws_from_release_to_release():
    assert random_draw(0, 0, 0) == 0.42098526545066806
    assert random_draw(-5, 1, 1000) == 0.436043829226738


@pytest.mark.parametrize("build", [BUILDS[0], torch.float32], ids=str)
def test_rows_with_different_settings_sample_together_as_they_do_alone(model, build):
    runner, rng = open_runner(model, build, length=64, slots=40), np.random.default_rng(0)
    slots, stepper = runner.slots, Stepper(runner)
    stepper.begin(0, np.zeros(40, np.int32))
    stepper.execute(stepper.chunk(0, 40, logits=40))
    rows = 3 * rng.standard_normal((40, VOCAB), np.float32)
    for row in range(40):
        slots.sampling[row] = (*FILTERS[row % len(FILTERS)], rng.random(), row % 4 == 0)
        slots.masks[row] = rng.integers(0, 256, slots.masks.shape[1])
    rows[7, 5] = np.nan
    picks = [SampleRequest(39 - row, row) for row in range(40)]
    plans = [SamplePlan([pick], edited=[row]) for pick, row in zip(picks, rows, strict=True)]
    alone = [token for plan in plans for token in runner.step(None, plan).tokens]
    assert runner.step(None, SamplePlan(picks, edited=list(rows))).tokens == alone
    assert alone.count(NO_TOKEN) == 1
