"""A reply with an adapter is bit-identical however it is computed, and shares no other's pages."""

import pytest

from tests.support.adapters import adapted_job
from tests.support.engine import Harness, job, random_prompt
from tests.support.kernels import BUILDS

# Some adapters have several requests, which lie apart in the batch. None is the base model.
NAMES = ["plain", None, "dora", "patterns", "plain", "head", "dora", None]
LENGTHS = [70, 40, 1, 29, 13, 33, 50, 3]
WIDTHS = ("none", "int8", "int4")


def jobs_for(harness):
    return [
        adapted_job(harness, name, random_prompt(length, seed), 12)
        for seed, (name, length) in enumerate(zip(NAMES, LENGTHS, strict=True))
    ]


def assert_same(results, references):
    assert [a.same_as(b) for a, b in zip(results, references, strict=True)] == [True] * len(results)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((build, width), marks=() if build == BUILDS[0] else pytest.mark.slow)
        for build in BUILDS
        for width in WIDTHS
    ],
    ids="-".join,
)
def serve(request, base, adapters):
    usual = {"lora_modules": adapters, "speculation": "off", "threads": 1, "max_model_len": 128}
    return lambda **changes: Harness(base, *request.param, **usual | changes)


@pytest.fixture(scope="module")
def alone(serve):
    with serve() as harness:
        return [harness.run(each)[0] for each in jobs_for(harness)]


def test_in_a_batch_in_chunks_bypassed_and_on_more_threads(serve, alone):
    with serve(max_num_batched_tokens=19, max_graph_capture_tokens=32, threads=3) as harness:
        assert_same(harness.run(*jobs_for(harness)), alone)
        assert harness.steps("prefill")["bypass"]
        assert harness.steps("prefill")["replay"]


def test_the_base_model_keeps_the_bits_of_a_server_without_adapters(serve, alone):
    with serve(lora_modules=None) as harness:
        for seed in (index for index, name in enumerate(NAMES) if name is None):
            [result] = harness.run(job(random_prompt(LENGTHS[seed], seed), 12))
            assert result.same_as(alone[seed])


def test_with_drafts_from_the_base_model(serve, alone, base):
    with serve(speculation="ngram", draft_model=str(base)) as harness:
        assert_same([harness.run(each)[0] for each in jobs_for(harness)], alone)
        assert harness.engine.core.draft_tokens


def test_a_prefix_is_reused_by_its_own_adapter_only(base, adapters):
    twins = adapters | {"twin": adapters["plain"]}
    names, prompt = [None, *twins], random_prompt(70)
    with Harness(base, lora_modules=twins, threads=1) as harness:
        first, again = (
            [harness.run(adapted_job(harness, n, prompt))[0] for n in names] for _ in "12"
        )
    assert {result.usage.cached_tokens for result in first} == {0}
    assert {result.usage.cached_tokens for result in again} == {64}
    assert_same(again, first)
    assert len({result.logits[0].tobytes() for result in first}) == len(names) - 1


def test_a_reload_keeps_unchanged_adapters_and_a_job_keeps_a_removed_one(base, adapters):
    prompt = random_prompt(40)
    with Harness(base, lora_modules=adapters, threads=1) as harness:
        model, kept = harness.model, harness.model.jobs.adapters["dora"]
        old_job = adapted_job(harness, "plain", prompt)
        before = harness.run(old_job, adapted_job(harness, "patterns", prompt))
        new = {"dora": adapters["dora"], "plain": adapters["patterns"]}
        model.use_adapters(model.load_adapters(new))
        assert model.jobs.adapters.keys() == new.keys()
        assert model.jobs.adapters["dora"] is kept
        after = harness.run(old_job, adapted_job(harness, "plain", prompt))
    assert_same(after, before)
    assert [result.usage.cached_tokens for result in after] == [32, 0]
