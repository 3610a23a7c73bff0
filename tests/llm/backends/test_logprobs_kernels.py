"""The C kernel for logprobs, against NumPy."""

import numpy as np
import pytest

from llm.backends.cpu import sampler
from llm.backends.cpu.sampler import RowToScore
from llm.backends.cpu.thread_pool import ThreadPool
from llm.frontend.events import Token
from llm.step import LOWEST_LOGPROB
from tests.support.engine import Harness, job, random_prompt
from tests.support.kernels import BUILDS, kernels_for

VOCAB = 3 * 16384 + 5  # The last part is a partial vector, and shorter than the top k.


def random_row(seed, size=VOCAB):
    return (4 * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


def changed(where, value):
    row = random_row(0).round()
    row[where] = value
    return row


ROWS = {
    "random": random_row(1),
    "one part": random_row(2, 21),
    "ties": random_row(3).round().clip(None, 12),
    "flat": changed(slice(None), 3),
    "ascending": np.sort(random_row(4)),
    "below the floor": changed(7, 1e30),
    "parts of -inf": changed(slice(40000), -np.inf),
    "three finite": changed(slice(3, None), -np.inf),
    "all -inf": changed(slice(None), -np.inf),
    "+inf": changed([5, 20000], np.inf),
    "some NaNs": changed([0, 17000, VOCAB - 1], np.nan),
    "a part of NaNs": changed(slice(3 * 16384, None), np.nan),
    "all NaN": changed(slice(None), np.nan),
}


def in_c(build, requests, threads=2):
    library = kernels_for(build)
    return sampler.score_rows(library, ThreadPool(library, threads), requests).unpack()


@np.errstate(invalid="ignore")
def in_numpy(logits, token, count):
    """The token's rank, the likeliest tokens, and the logprobs of them all."""
    largest, likeliest = logits.max(), []
    if count:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        likeliest = contenders[np.argsort(-logits[contenders], kind="stable")][:count].tolist()
    log_total = np.log(np.exp(logits - largest).sum())
    logprobs = logits[[token, *likeliest]].astype(np.float64) - largest - log_total
    rank = 1 + np.count_nonzero(logits > logits[token])
    return rank, likeliest, np.fmax(logprobs, LOWEST_LOGPROB).tolist()


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ROWS)
def test_the_kernel_matches_numpy(build, name):
    row = ROWS[name]
    tokens = (0, 7, len(row) - 1)
    requests = [RowToScore(row, token, count) for token in tokens for count in (0, 1, 4, 20)]
    for request, found in zip(requests, in_c(build, requests), strict=True):
        rank, likeliest, logprobs = in_numpy(*request)
        assert (found.rank, found.likeliest) == (rank, tuple(likeliest))
        assert [found.logprob, *found.likeliest_logprobs] == pytest.approx(logprobs, abs=2e-6)


@pytest.mark.parametrize("name", ["below the floor", "all -inf", "+inf", "some NaNs"])
def test_logprobs_are_never_below_the_floor_nor_nan(name):
    request = RowToScore(ROWS[name], 9, 0)
    assert in_c(BUILDS[0], [request])[0].logprob == LOWEST_LOGPROB


def test_results_depend_on_neither_the_batch_nor_the_threads():
    requests = [RowToScore(random_row(seed), seed, 3 * seed) for seed in range(7)]
    alone = [in_c(BUILDS[0], [request], threads=1)[0] for request in requests]
    for threads in (2, 5, 96):
        assert in_c(BUILDS[0], requests, threads) == alone


def test_each_choice_of_a_step_gets_the_logprobs_of_its_unedited_logits(tiny):
    prompt = random_prompt(20)
    jobs = [
        job(prompt, 9, logprobs=3),
        job(random_prompt(9, 1), 9),
        job(prompt, 9, logprobs=3, logit_bias={150: 100.0}),
    ]
    with Harness(tiny) as harness:
        plain, silent, biased = harness.run(*jobs)
    first, none, last = (
        [each for event in result.events if isinstance(event, Token) for each in event.logprobs]
        for result in (plain, silent, biased)
    )
    assert not none
    for logprobs, row, token in zip(first, plain.logits, plain.tokens, strict=True):
        expected = row[token] - np.logaddexp.reduce(row.astype(np.float64))
        assert logprobs.chosen.logprob == pytest.approx(expected, abs=2e-6)
    assert last[0].likeliest == first[0].likeliest
    assert last[0].chosen.rank == 1 + np.count_nonzero(plain.logits[0] > plain.logits[0][150]) > 1
