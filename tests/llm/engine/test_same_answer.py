"""A request's logits are bit-identical however the engine happens to compute them."""

from functools import cache
from itertools import product

import pytest

from llm.step import PAGE_TOKENS, pages_for
from tests.support.engine import Harness, job, random_prompt
from tests.support.kernels import BUILDS
from tests.support.models import SMOL, folder_of

# The lengths straddle blocks and attention's spans. Two jobs draw random numbers.
JOBS = [
    job(random_prompt(250, seed=1), 12),
    job(random_prompt(30, seed=2), 12, temperature=0.9, top_p=0.9, seed=7),
    job(random_prompt(1, seed=3), 12),
    job(random_prompt(63, seed=4), 12, temperature=1.3, top_k=40, seed=8),
]

WIDTHS = ("bf16", "int8", "int4")

pytestmark = pytest.mark.parametrize(
    "subject",
    [
        ("smol", BUILDS[0], "bf16"),
        pytest.param(("smol", BUILDS[0], "int4"), marks=pytest.mark.slow),
        *product(["tiny"], BUILDS, WIDTHS),
        *product(["experts"], BUILDS[:1], WIDTHS),
    ],
    ids="-".join,
    indirect=True,
)


@pytest.fixture
def subject(request, tiny, tiny_experts):
    name, build, width = request.param
    folder = folder_of(SMOL) if name == "smol" else {"tiny": tiny, "experts": tiny_experts}[name]
    return folder, build, "none" if width == "bf16" else width


@cache
def alone(subject):
    with Harness(*subject, speculation="off") as harness:
        results = [harness.run(each)[0] for each in JOBS]
        assert harness.steps("prefill") == {"replay": len(JOBS), "bypass": 0, "eager": 0}
    assert not results[0].same_as(results[1])
    return results


def check(harness, subject):
    results = harness.run(*JOBS)
    for result, expected in zip(results, alone(subject), strict=True):
        assert len(result.logits) == 12
        assert result.same_as(expected)
    return results


def test_batched_then_cached(subject):
    with Harness(*subject) as harness:
        first = check(harness, subject)
        assert harness.steps("decode")["replay"] < 2 * 12
        second = check(harness, subject)
    assert [result.usage.cached_tokens for result in first] == [0, 0, 0, 0]
    assert [result.usage.cached_tokens for result in second] == [224, 0, 0, 32]


def test_cached_from_generated_tokens(subject):
    """Blocks that decoding filled hold what a prefill would have put there."""
    expected = alone(subject)[0]
    with Harness(*subject) as harness:
        harness.run(JOBS[0])
        [result] = harness.run(job([*JOBS[0].prompt, *expected.tokens[:10]], 2))
    assert result.usage.cached_tokens == 256
    assert all((a == b).all() for a, b in zip(result.logits, expected.logits[10:], strict=True))


def test_chunked(subject):
    with Harness(*subject, max_num_batched_tokens=23, max_graph_capture_tokens=9999) as harness:
        check(harness, subject)
        assert harness.steps("prefill")["replay"] >= 15


def test_bypassed(subject):
    with Harness(*subject, max_graph_capture_tokens=0) as harness:
        check(harness, subject)
        assert harness.steps("prefill")["replay"] == harness.steps("decode")["bypass"] == 0


@pytest.mark.parametrize("threads", [1, 5])
def test_eager_on_any_number_of_threads(subject, threads):
    with Harness(*subject, enforce_eager=True, threads=threads) as harness:
        check(harness, subject)
        assert harness.steps("decode")["replay"] == harness.engine.stats().graph_bytes == 0


def test_speculated(subject):
    """With three tokens to choose from, some drafts are right and some wrong."""
    few = dict.fromkeys([500, 600, 700], 50)
    samplings = [{}, {"temperature": 1, "frequency_penalty": 0.1}, {"temperature": 99, "top_k": 3}]
    jobs = [
        job(random_prompt(5 + 12 * n), 50, logit_bias=few, seed=3, **sampling)
        for n, sampling in enumerate(samplings)
    ]
    with Harness(*subject, speculation="off") as harness:
        expected = harness.run(*jobs)
        assert harness.engine.stats().draft_tokens == 0
    with Harness(*subject) as harness:
        assert all(a.same_as(b) for a, b in zip(harness.run(*jobs), expected, strict=True))
        stats = harness.engine.stats()
    assert stats.draft_tokens > stats.accepted_draft_tokens > 0


def test_preempted(subject):
    with Harness(*subject, slots=1) as probe:
        blocks = pages_for(262) + 1
        size = blocks * probe.backend.cache_layout.page_bytes
    with Harness(*subject, kv_cache_memory_bytes=size, max_model_len=blocks * PAGE_TOKENS) as h:
        check(h, subject)
        assert h.engine.stats().preemptions > 0
        assert h.engine.stats().pages_used == 0
