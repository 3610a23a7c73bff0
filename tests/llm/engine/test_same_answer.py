"""A request's logits are bit-identical however the engine happens to compute them."""

from functools import cache
from itertools import cycle, groupby, product

import numpy as np
import pytest

from tests.support.engine import Harness, job, random_prompt
from tests.support.families import VARIANTS
from tests.support.gguf_models import BLOCK_SHAPE, make_random_gguf
from tests.support.kernels import BUILDS
from tests.support.models import SMOL, folder_of, make_small
from tests.support.packers import SCHEMES, quantize_model

# The lengths straddle pages and attention's spans. Two jobs draw random numbers.
JOBS = [
    job(random_prompt(250, seed=1), 12),
    job(random_prompt(30, seed=2), 12, temperature=0.9, top_p=0.9, seed=7),
    job(random_prompt(1, seed=3), 12),
    job(random_prompt(63, seed=4), 12, temperature=1.3, top_k=40, seed=8),
]

WIDTHS = ("bf16", "int8", "int4")
BYTE_CACHE = "int8_and_cache"
# Between them, these have every kind of state and every op.
STATEFUL = (
    "qwen3_5_moe",
    "nemotron_3",
    "lfm2",
    "deepseek_v3",
    "gpt_oss",
    "gemma4_shared_kv",
    "llama4_scout",
)
# Between them, these have every canonical form: scales, offsets, tables, floats and input orders.
GGUF_TYPES = {
    **{name: [name] for name in ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "F16")},
    "mixed": ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "F16", "Q5_1", "Q4_0"],
}
CHECKPOINT_SCHEMES = ("awq", "gptq_act_order", "fp8", "modelopt_nvfp4")
QUICK = [
    ("mixed", BUILDS[0], "bf16"),
    ("gptq_act_order", BUILDS[0], "bf16"),
    *(("biases", build, width) for build, width in zip(BUILDS, cycle(WIDTHS))),
    *product(STATEFUL, BUILDS[:1], ["bf16"]),
    ("qwen3_5_moe", BUILDS[0], "int4"),
    ("nemotron_3", BUILDS[-1], "int8"),
    ("gemma4_shared_kv", BUILDS[0], BYTE_CACHE),
    ("deepseek_v3", BUILDS[-1], BYTE_CACHE),
]
EVERY = [
    *product(["smol"], BUILDS[:1], ["bf16", "int4"]),
    *product(["biases", *STATEFUL], BUILDS, [*WIDTHS, BYTE_CACHE]),
    *product([*GGUF_TYPES, *CHECKPOINT_SCHEMES], BUILDS, ["bf16"]),
]

pytestmark = pytest.mark.parametrize(
    "subject",
    [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in EVERY],
    ids="-".join,
    indirect=True,
)


@cache
def checkpoint(name, parent):
    folder = parent / f"same_{name}"
    if name in GGUF_TYPES:
        return make_random_gguf(folder, GGUF_TYPES[name])
    if name in CHECKPOINT_SCHEMES:
        shape = BLOCK_SHAPE | {"hidden_size": 160, "moe_intermediate_size": 128}
        original = make_small(folder / "original", **VARIANTS["qwen3_moe"] | shape)
        return quantize_model(original, folder, SCHEMES[name])[0]
    return folder_of(SMOL) if name == "smol" else make_small(folder, **VARIANTS[name])


@pytest.fixture
def subject(request, tmp_path_factory):
    name, build, width = request.param
    return (
        checkpoint(name, tmp_path_factory.getbasetemp()),
        build,
        "none" if width == "bf16" else width.removesuffix("_and_cache"),
        "int8" if width == BYTE_CACHE else "auto",
    )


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
    """Pages that decoding filled hold what a prefill would have put there."""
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


def test_interrupted_and_then_part_way_beside_another_tenants_prompt(subject):
    jobs = [job(random_prompt(700, 5), 3), JOBS[1], job(random_prompt(650, 6), 3, tenant="b")]
    with Harness(*subject, max_num_batched_tokens=600, max_graph_capture_tokens=0) as harness:
        harness.engine.core.scheduler.pacer.observe = lambda *_: None  # Chunks stay small.
        results = harness.run(*jobs, joins_in_first_step=True)
    assert [chunks[0].start for chunks in harness.step_chunks[:2]] == [0, 0]
    order = [
        chunk.slot for chunks in harness.step_chunks[1:] for chunk in chunks if chunk.is_prompt
    ]
    assert len(list(groupby(order))) > 4
    with Harness(*subject) as harness:
        assert all(r.same_as(harness.run(j)[0]) for r, j in zip(results, jobs, strict=True))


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
    few = dict.fromkeys([50, 60, 70], 50)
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
        # What the drafts left in the cache serves a later request.
        first, longer = jobs[0], [*jobs[0].prompt, *expected[0].tokens[:40]]
        [resumed] = harness.run(job(longer, 10, logit_bias=first.logit_bias))
    assert stats.draft_tokens > stats.accepted_draft_tokens > 0
    assert resumed.usage.cached_tokens == 32
    assert np.array_equal(resumed.logits, expected[0].logits[40:])


def test_preempted_while_speculating(subject, monkeypatch):
    # Otherwise a cache this small would leave a recurrent model no room to draft.
    monkeypatch.setattr("llm.cache.manager._DRAFT_SHARE", 1)
    few = dict.fromkeys([50, 60], 50)
    jobs = [job(random_prompt(20 + 9 * n, n), 110, logit_bias=few) for n in range(3)]
    with Harness(*subject, speculation="off") as harness:
        expected, layout = harness.run(*jobs), harness.backend.cache_layout
    # Two can start together, but they cannot both finish.
    size = 2 * layout.sequence_pages(96, 40) * layout.page_bytes
    sizes = {"kv_cache_memory_bytes": size, "max_model_len": 160, "max_num_batched_tokens": 40}
    with Harness(*subject, **sizes) as harness:
        assert all(a.same_as(b) for a, b in zip(harness.run(*jobs), expected, strict=True))
        stats = harness.engine.stats()
    assert stats.preemptions > 0
    assert stats.accepted_draft_tokens > 0
    assert stats.pages_used == 0
