"""For one number of ranks, a request's logits are bit-identical however they are computed."""

import numpy as np
import pytest

from tests.support.engine import Harness, assert_close, job, random_prompt
from tests.support.kernels import BUILDS
from tests.support.logits import open_runner, scattered_stepper
from tests.support.rank_threads import rank_threads
from tests.support.vision import job_for, make_vision_checkpoint, picture

FEW = dict.fromkeys([50, 60, 70], 50)  # With so few tokens to choose from, some drafts are right.
JOBS = [
    job(random_prompt(70, seed=1), 12, logit_bias=FEW),
    job(random_prompt(30, seed=2), 6, temperature=0.9, top_p=0.9, seed=7),
    job(random_prompt(1, seed=3), 6),
]
SIZES = {"slots": 3, "max_model_len": 96}
SUBJECTS = [
    ("qwen3_5_moe", 2, "none"),
    *(
        pytest.param(name, ranks, width, marks=pytest.mark.slow)
        for name in ("granite_4_mamba", "nemotron_3", "lfm2", "deepseek_v3", "gpt_oss", "olmo3")
        for ranks, width in ((2, "int4"), (4, "none"))
    ),
]


def harness_on(ranks, *given, **settings):
    with rank_threads(ranks):
        return Harness(*given, **{"threads": 1} | settings)


def assert_same(results, expected):
    assert all(a.same_as(b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize(("name", "ranks", "quantization"), SUBJECTS)
def test_batched_cached_speculated_chunked_and_bypassed(
    checkpoint, name, ranks, quantization, monkeypatch
):
    def opened(**settings):
        return harness_on(ranks, checkpoint(name), quantization=quantization, **SIZES | settings)

    with opened(speculation="off", enforce_eager=True) as harness:
        alone = [harness.run(each)[0] for each in JOBS]
    with opened(threads=3) as harness:
        assert_same(harness.run(*JOBS), alone)
        assert_same(again := harness.run(*JOBS), alone)
        assert again[0].usage.cached_tokens == 64
        assert harness.engine.stats().draft_tokens > 0
        assert harness.steps("decode")["replay"] > 0
    # A slot now holds a few rows, so that a reduction takes several meetings.
    monkeypatch.setattr("llm.backends.cpu.collective.SLOT_BYTES", 2048)
    with opened(max_num_batched_tokens=23, max_graph_capture_tokens=40) as harness:
        assert_same(harness.run(*JOBS), alone)
        assert min(harness.steps("prefill")[path] for path in ("replay", "bypass")) > 0


@pytest.mark.slow
def test_preempted(checkpoint):
    jobs = [job(random_prompt(20 + 9 * n, n), 110, logit_bias=FEW) for n in range(3)]
    with harness_on(2, checkpoint("qwen3_5_moe"), speculation="off") as harness:
        expected, layout = harness.run(*jobs), harness.backend.cache_layout
    size = 2 * layout.sequence_pages(96, 40) * layout.together(2).page_bytes
    sizes = {"kv_cache_memory_bytes": size, "max_model_len": 160, "max_num_batched_tokens": 40}
    with harness_on(2, checkpoint("qwen3_5_moe"), **sizes) as harness:
        assert_same(harness.run(*jobs), expected)
        assert harness.engine.stats().preemptions > 0


@pytest.fixture
def runner(checkpoint):
    with rank_threads(4):
        return open_runner(checkpoint("biases"), BUILDS[0], 40, threads=1)


def first_step(runner):
    stepper = scattered_stepper(runner)
    stepper.begin(0, np.array(random_prompt(40), np.int32))
    return stepper.step(stepper.chunk(0, 40))


def test_every_rank_has_the_same_whole_logits(runner):
    expected = first_step(runner)
    assert [np.array_equal(each[:1], expected) for each in runner.backend.logits] == [True] * 4


@pytest.mark.parametrize("voter", [0, 3])
def test_if_one_rank_finds_a_step_abandoned_all_stop_together_and_stay_in_step(runner, voter):
    def calls():
        return np.array([table.kernel_calls[0] for table in runner.backend.tables])

    expected, whole = first_step(runner), calls()
    runner.backend.tables[voter].abandoned[0] = True
    first_step(runner)
    [stopped_after] = set(calls() - whole)
    assert stopped_after < whole[0] / 4
    runner.backend.tables[voter].abandoned[0] = False
    assert np.array_equal(first_step(runner), expected)


@pytest.mark.slow
def test_every_rank_takes_the_first_ones_image_embeddings(tmp_path):
    folder, results = make_vision_checkpoint(tmp_path, "qwen3_vl"), []
    for ranks in (1, 2):
        with harness_on(ranks, folder) as harness:
            results.append(harness.run(job_for(harness, picture(90, 50), "What is it?")))
    assert_close(*results, tolerance=0.02)
