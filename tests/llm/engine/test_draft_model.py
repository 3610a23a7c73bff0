"""A draft model changes no bit of an answer, and stops drafting where that gains nothing."""

import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from llm.engine.proposers.gain import TRIAL_SHARE, DraftGain, DraftWork
from llm.errors import LoadError
from llm.weights.checkpoint import Checkpoint
from tests.support.engine import Harness, job, random_prompt
from tests.support.families import VARIANTS
from tests.support.models import SMALL_VOCAB, make_small
from tests.support.settings import resolved_config

pytestmark = pytest.mark.cpu_backend

MODELS = VARIANTS | {
    "plain": {},
    "padded": {"vocab_size": SMALL_VOCAB + 100},
    "short": {"max_position_embeddings": 48},
    "other": {"hidden_size": 40},
}
# Between them: keys and values, a window, two kinds of recurrent state, and LongRoPE's restart.
STATES = ["mistral", "granite_4_mamba_groups", "longrope"]
MORE_STATES = ["qwen3_5_moe", "lfm2", "deepseek_v3", "gemma4_shared_kv", "llama4_scout"]
EVERY_STATE = [*STATES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_STATES)]

# The draft model knows nothing of a bias, so one makes some of its guesses wrong.
BIASED = 20
BIAS = dict.fromkeys(range(BIASED), 1.5)
JOBS = [
    job(random_prompt(100, seed=1), 70, logit_bias=BIAS),
    job(random_prompt(30, seed=2), 50, temperature=0.9, top_p=0.9, seed=7, sibling=1),
    job(random_prompt(1, seed=3), 60, temperature=0.3, top_k=9, frequency_penalty=0.5, seed=8),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: make_small(tmp_path_factory.mktemp(name), **MODELS[name]))


@pytest.fixture
def clock(monkeypatch):
    """Barely moves but for the steps of a `Drafting` engine, so that its choices never vary."""

    def read():
        clock.now += 1e-9
        return clock.now

    clock = SimpleNamespace(now=0.0, perf_counter=read)
    for module in ("core", "proposers.draft_model", "proposers.draft_runner"):
        monkeypatch.setattr(f"llm.engine.{module}.time", clock)
    return clock


class Drafting(Harness):
    """A step of the draft model takes `cost` times the served model's. Rows add to both."""

    def __init__(self, clock, folder, draft, width="none", cost=0.02, row_cost=0.02, **settings):
        super().__init__(
            folder, draft_model=str(draft), draft_quantization=width, threads=1, **settings
        )
        self.core = self.engine.core
        self.draft = self.core.scheduler.proposers[1].model
        self.plans = []  # Of both models, each with whether it is the draft model's.
        for runner, scale in ((self.core.runner, 0.01), (self.draft.runner, 0.01 * cost)):

            def execute(plan, execute=runner.execute, scale=scale, runner=runner):
                clock.now += scale * (1 + row_cost * (sum(c.length for c in plan.chunks) - 1))
                self.plans.append((runner is self.draft.runner, plan))
                return execute(plan)

            runner.execute = execute

    @property
    def draft_chunks(self):
        return [chunk for is_draft, plan in self.plans if is_draft for chunk in plan.chunks]

    def without_ngrams(self):
        self.core.scheduler.proposers[:] = self.core.scheduler.proposers[1:2]
        return self


def plain_results(folder, jobs):
    with Harness(folder, speculation="off", threads=1) as harness:
        return harness.run(*jobs)


def assert_same(results, expected):
    assert all(a.same_as(b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("name", EVERY_STATE)
def test_an_int4_copy_changes_no_bit_batched_cached_or_preempted(
    name, checkpoint, clock, monkeypatch
):
    # Otherwise a cache this small would leave a recurrent model no room to draft.
    monkeypatch.setattr("llm.cache.manager._DRAFT_SHARE", 1)
    folder = checkpoint(name)
    growing = [job(random_prompt(20 + 9 * n, n), 110, temperature=n, seed=n) for n in range(3)]
    expected = plain_results(folder, JOBS + growing)
    with Drafting(clock, folder, folder, "int4").without_ngrams() as harness:
        assert_same(harness.run(*JOBS), expected[:3])
        assert_same(again := harness.run(*JOBS), expected[:3])
    assert again[0].usage.cached_tokens == 96
    assert harness.core.draft_tokens > harness.core.accepted_draft_tokens > 30

    # Two can start together, but they cannot both finish.
    layout, sizes = harness.backend.cache_layout, {"max_model_len": 160}
    sizes["max_num_batched_tokens"] = 40
    with Drafting(clock, folder, folder, "int4", **sizes) as roomy:
        ratio = roomy.draft.cache.pool.size / roomy.core.cache.pool.size
    size = int(2 * layout.sequence_pages(96, 40) * layout.page_bytes * (1 + ratio)) + 999
    with Drafting(clock, folder, folder, "int4", kv_cache_memory_bytes=size, **sizes) as harness:
        assert_same(harness.without_ngrams().run(*growing), expected[3:])
    assert harness.core.scheduler.preemptions > 0
    assert harness.core.accepted_draft_tokens > 0
    assert harness.core.cache.pool.used == harness.draft.cache.pool.used == 0


@pytest.mark.parametrize("name", EVERY_STATE)
def test_the_draft_models_own_state_survives_wrong_guesses_and_prefix_hits(name, checkpoint, clock):
    """An exact copy must have the served model's logits wherever both have read the same text."""
    harness = Drafting(clock, checkpoint(name), checkpoint(name)).without_ngrams()
    backend, seen = harness.draft.runner.backend, []

    def sample(logits, plan, sample=backend.sample):
        if plan.samples:
            [chunk] = harness.plans[-1][1].chunks
            text = harness.draft.runner.slots.tokens[0, : chunk.start + chunk.length]
            seen.append((text.tolist(), logits[0].copy()))
        return sample(logits, plan)

    backend.sample = sample
    prompt = JOBS[0].prompt.tolist()
    with harness:
        for first_read in (0, 96):
            seen.clear()
            harness.plans.clear()
            [result] = harness.run(JOBS[0])
            assert harness.draft_chunks[0].start == first_read
            whole = prompt + result.tokens
            right = [(len(text), row) for text, row in seen if text == whole[: len(text)]]
            assert 40 < len(right) < len(seen)
            for length, row in right:
                assert np.array_equal(row[BIASED:], result.logits[length - len(prompt)][BIASED:])


def test_the_draft_model_samples_with_the_served_models_draws(checkpoint, clock):
    with Drafting(clock, checkpoint("plain"), checkpoint("plain")).without_ngrams() as harness:
        harness.run(JOBS[1], job(random_prompt(9), 50, temperature=2, min_p=0.1, seed=5))
    assert harness.core.draft_tokens == harness.core.accepted_draft_tokens > 60


@pytest.mark.parametrize(
    ("served", "draft"),
    [
        ("mistral", "granite_4_mamba_groups"),
        ("granite_4_mamba_groups", "mistral"),
        ("plain", "padded"),
        ("padded", "plain"),
        ("plain", "short"),
    ],
)
def test_models_may_differ_in_state_embeddings_and_context(served, draft, checkpoint, clock):
    """At this temperature the draw alone picks the token, so even a stranger can guess it."""
    jobs = [job(random_prompt(9 + n), 70, temperature=999, seed=n) for n in range(2)]
    with Drafting(clock, checkpoint(served), checkpoint(draft)).without_ngrams() as harness:
        assert_same(harness.run(*jobs), plain_results(checkpoint(served), jobs))
    assert harness.core.draft_tokens > 0
    assert harness.core.accepted_draft_tokens > 0 or "padded" in (served, draft)
    assert harness.core.slots.tokens.max() < MODELS[served].get("vocab_size", SMALL_VOCAB)
    assert harness.draft.runner.slots.tokens.max() < MODELS[draft].get("vocab_size", SMALL_VOCAB)
    assert harness.draft.cache.pool.used == 0


def test_a_long_match_drafts_in_place_of_the_model(checkpoint, clock):
    with Drafting(clock, checkpoint("plain"), checkpoint("plain")) as harness:
        harness.run(job([7] * 20, 60, logit_bias={7: 100}))
    assert harness.core.accepted_draft_tokens > 40
    assert not harness.draft_chunks


def test_a_doubtful_guess_ends_a_draft(checkpoint, clock):
    def longest_first_draft(temperature):
        folder = checkpoint("plain")
        with Drafting(clock, folder, folder).without_ngrams() as harness:
            harness.run(job(random_prompt(9), 20, temperature=temperature))
        served = [plan.chunks[0] for is_draft, plan in harness.plans[1:] if not is_draft]
        return next(chunk.length - 1 for chunk in served if chunk.length > 1)

    assert longest_first_draft(2) <= 2 < 6 <= longest_first_draft(0.01)


@pytest.mark.parametrize(
    ("draft", "batch", "costs"),
    [
        ("other", 1, {"cost": 0.2}),
        pytest.param("plain", 1, {"cost": 1.5}, marks=pytest.mark.slow),
        ("plain", 1, {"cost": 0.2, "row_cost": 1}),
        pytest.param("plain", 6, {"cost": 0.5, "row_cost": 0.3}, marks=pytest.mark.slow),
    ],
    ids=["always wrong", "too slow", "rows cost as much as steps", "large batch"],
)
def test_a_draft_model_that_gains_nothing_costs_little(draft, batch, costs, checkpoint, clock):
    jobs = [job(random_prompt(9, n), 1000, temperature=0.5, seed=n) for n in range(batch)]
    with Drafting(clock, checkpoint("plain"), checkpoint(draft), **costs) as harness:
        harness.without_ngrams().run(*jobs)
        with_drafts, clock.now = clock.now, 0
        harness.core.scheduler.proposers.clear()
        harness.run(*jobs)
    assert harness.core.draft_tokens > 0
    assert with_drafts < clock.now * (1 + 1.5 * TRIAL_SHARE)


def test_drafting_resumes_once_it_gains_again(checkpoint, clock):
    folder, prompt = checkpoint("plain"), random_prompt(9)
    with Drafting(clock, folder, folder, cost=0.2).without_ngrams() as harness:
        harness.run(job(prompt, 100, logit_bias={7: 100}))
        assert harness.core.draft_tokens < 60
        harness.run(job(prompt, 300, temperature=1))
        clock.now = 0
        harness.run(job(prompt, 300, temperature=1, seed=1))
    assert clock.now < 300 / 2


def test_uneven_steps_and_hard_passages_do_not_stop_drafts_that_gain():
    gain, generator, drafted = DraftGain(batch_size=1), random.Random(0), 0

    def uneven(seconds):
        stall = 5 if generator.random() < 0.05 else 1
        return seconds * generator.uniform(0.7, 1.3) * stall

    for step in range(2000):
        work = DraftWork()
        if gain.may_draft:
            drafted += 1
            accepted = 0 if step % 100 >= 88 else generator.randrange(3)
            work = DraftWork(
                drafting_seconds=uneven(0.4), passes=2, sequences=1, rows=2, accepted=accepted
            )
        gain.observe(work, uneven(1 + 0.05 * work.rows), work.rows)
    assert drafted > 1900


def test_a_full_batch_never_runs_the_draft_model(checkpoint, clock):
    with Drafting(clock, checkpoint("plain"), checkpoint("plain"), slots=12) as harness:
        harness.run(*(job(random_prompt(9, n), 40 - n, temperature=1) for n in range(12)))
    assert not harness.draft_chunks


def test_a_long_prompt_is_read_after_its_first_token_and_only_for_a_long_reply(checkpoint, clock):
    folder = checkpoint("plain")
    with Drafting(clock, folder, folder, cost=0.2, row_cost=0.1).without_ngrams() as harness:
        harness.run(job(random_prompt(700), 20))
        assert sum(chunk.length for chunk in harness.draft_chunks) < 200
        assert harness.core.draft_tokens == 0
        harness.plans.clear()
        harness.run(job(random_prompt(700, seed=1), 300, temperature=1))
    is_draft, first = harness.plans[0]
    assert (is_draft, first.chunks[0].length, first.chunks[0].logits) == (False, 700, 1)
    assert max(chunk.length for chunk in harness.draft_chunks) < 200
    assert harness.core.accepted_draft_tokens > 150
    assert harness.draft.runner.dispatcher.steps["prefill"]["bypass"] == 0


def test_requests_outlive_a_draft_model_that_fails(checkpoint, clock, caplog):
    folder = checkpoint("plain")
    with Drafting(clock, folder, folder) as harness:
        harness.draft.runner.backend.sample = lambda *_: 1 / 0
        assert_same(harness.run(*JOBS), plain_results(folder, JOBS))
    assert "The draft model failed" in caplog.text
    assert harness.draft.cache.pool.used == 0


def test_both_caches_and_both_sets_of_graphs_keep_to_one_budget(checkpoint, clock):
    budgets = {"kv_cache_memory_bytes": 3_000_000, "graph_memory_bytes": 1_000_000}
    harness = Drafting(clock, checkpoint("plain"), checkpoint("granite_4_mamba_groups"), **budgets)
    runners = (harness.core.runner, harness.draft.runner)
    caches = [each.capacity.pages * each.backend.cache_layout.page_bytes for each in runners]
    assert 2_900_000 < sum(caches) <= 3_000_000
    assert sum(each.capacity.graph_bytes for each in runners) == 1_000_000


def test_the_draft_model_is_a_flag_a_variable_and_a_key_for_each_model(tmp_path):
    def drafts(*arguments, **environment):
        models = resolved_config(*arguments, **environment).models.values()
        return [(each.draft_model, each.draft_quantization) for each in models]

    path = tmp_path / "hotslot.toml"
    path.write_text('[models.a]\ndraft-model = "d"\ndraft-quantization = "none"\n[models.b]\n')
    assert drafts("--config", path) == [("d", "none"), (None, "int8")]
    assert drafts("--draft-model", "d", "--draft-quantization", "int4") == [("d", "int4")]
    assert drafts(HOTSLOT_DRAFT_MODEL="d") == [("d", "int8")]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"backend": "torch"}, "both models need the cpu back end, but .* gets torch"),
        ({"speculation": "off"}, "it cannot go with --speculation off"),
        ({"draft_model": "/no/such/folder"}, "/no/such/folder is n"),
    ],
)
def test_unfit_settings_are_refused_by_name(settings, reason, checkpoint, monkeypatch):
    folder = checkpoint("plain")
    monkeypatch.delattr(Checkpoint, "fetch_weights")
    with pytest.raises(LoadError, match=f"^draft-model .*: {reason}"):
        Harness(folder, **{"draft_model": str(folder)} | settings)


def test_a_width_for_no_draft_model_gets_a_warning(checkpoint, caplog):
    folder = checkpoint("plain")
    Harness(folder)
    Harness(folder, draft_model=str(folder), draft_quantization="int4")
    assert "no effect" not in caplog.text
    Harness(folder, draft_quantization="int4")
    assert f"draft-quantization has no effect: {folder} has no draft-model" in caplog.text


def test_an_unfit_draft_model_is_refused_before_any_weights_load(checkpoint, tmp_path, monkeypatch):
    folder, renamed = checkpoint("plain"), make_small(tmp_path / "renamed")
    tokenizer = json.loads((renamed / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (renamed / "tokenizer.json").write_text(json.dumps(tokenizer))
    fallback = make_small(tmp_path / "fallback", "olmo2")
    monkeypatch.delattr(Checkpoint, "fetch_weights")
    with pytest.raises(LoadError, match=r"renamed: its vocabulary .* is 'b' in place of 'a'"):
        Harness(folder, draft_model=str(renamed))
    with pytest.raises(LoadError, match="fallback gets transformers"):
        Harness(folder, draft_model=str(fallback))
    with pytest.raises(LoadError, match="fallback gets transformers"):
        Harness(fallback, draft_model=str(folder))
