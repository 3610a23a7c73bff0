"""Prompts with images in the engine: the same answer under any load, and what is cached."""

import queue
import threading
from itertools import pairwise
from unittest import mock

import pytest

from llm.backends import pieces
from llm.engine import image_encoder
from llm.frontend.events import Failed, ends_choice
from llm.media import SlotMedia
from tests.support.engine import DEADLINE, Harness, job, random_prompt
from tests.support.server import wait_until
from tests.support.vision import job_for, make_vision_checkpoint, picture

pytestmark = pytest.mark.cpu_backend

# The images have one size, so their prompts have the same tokens.
FIRST, SECOND = picture(90, 50), picture(90, 50, seed=1)
PROMPTS = [
    (FIRST, "What is it?"),
    (SECOND, "What is it?"),
    ("Compare " * 90, FIRST, " with ", SECOND),
]


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_vl",
        "gemma3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("idefics3", "qwen3_5", "gemma4")),
    ],
)
def folder(request, tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def harness(folder):
    with Harness(folder, threads=2, max_num_batched_tokens=80) as harness:
        yield harness


@pytest.fixture(scope="module")
def alone(folder):
    """Each prompt's result, with no cache, no chunks, no graphs and one thread."""
    with Harness(folder, threads=1, enforce_eager=True, speculation="off") as harness:
        jobs = (job_for(harness, *each, cache_scope=str(i)) for i, each in enumerate(PROMPTS))
        return [harness.run(each)[0] for each in jobs]


def encoded(harness):
    return harness.engine.stats().encoded_images


def test_a_reply_is_the_same_in_a_batch_in_chunks_and_from_the_cache(harness, alone):
    assert not alone[0].same_as(alone[1])
    for _ in ("cold", "warm"):
        stream = job(random_prompt(40), max_tokens=30)
        _, *results = harness.run(stream, *(job_for(harness, *each) for each in PROMPTS))
        assert all(result.same_as(each) for result, each in zip(results, alone, strict=True))
    assert all(result.usage.cached_tokens for result in results)


def test_two_images_share_no_prefix_and_a_new_question_encodes_nothing(harness):
    before, words = encoded(harness), "Say " * 40
    jobs = [job_for(harness, each, words, cache_scope="new") for each in (FIRST, SECOND)]
    assert jobs[0].prompt.tolist() == jobs[1].prompt.tolist()
    assert [harness.run(each)[0].usage.cached_tokens for each in jobs] == [0, 0]
    assert encoded(harness) == before + 2
    [result] = harness.run(job_for(harness, FIRST, "Why?", cache_scope="new"))
    assert result.usage.cached_tokens
    assert encoded(harness) == before + 2


def test_a_cached_prefix_needs_no_embeddings(harness):
    question = (FIRST, "Say " * 40)
    harness.run(job_for(harness, *question, cache_scope="prefix"))
    before = encoded(harness)
    with mock.patch.object(harness.engine.images._cache, "get", return_value=None):
        harness.run(job_for(harness, *question, "and more", cache_scope="prefix"))
    assert encoded(harness) == before


def test_a_stream_does_not_starve_an_image_that_needs_a_whole_step(folder, harness, alone):
    budget = job_for(harness, FIRST).media.format.bidirectional_tokens or 49
    with Harness(folder, threads=1, max_num_batched_tokens=budget, speculation="off") as small:
        # With its embeddings at hand, the prompt waits for the scheduler alone.
        small.run(job_for(small, "Read", FIRST, SECOND))
        stream = job(random_prompt(8), max_tokens=60)
        _, result = small.run(stream, job_for(small, *PROMPTS[2]))
    assert result.same_as(alone[2])
    assert max(sum(chunk.length for chunk in step) for step in small.step_chunks) <= budget
    slots = [{chunk.slot for chunk in step} for step in small.step_chunks]
    assert slots[-1] == {0}
    assert all(0 in first | second for first, second in pairwise(slots))


def test_long_prompts_hold_only_the_embeddings_of_their_next_chunks(folder):
    def jobs(engine):
        albums = ([picture(90, 50, seed + each) for each in range(10)] for seed in (10, 40))
        return [job_for(engine, *each, tenant=str(i)) for i, each in enumerate(albums)]

    with Harness(folder, threads=1) as whole:
        expected = whole.run(*jobs(whole))
    held, advance = [], SlotMedia.advance

    def watched(self, *bounds):
        held.append(len(self.embeddings))
        return advance(self, *bounds)

    with (
        Harness(folder, threads=1, max_num_batched_tokens=80) as small,
        mock.patch.object(SlotMedia, "advance", watched),
    ):
        results = small.run(*jobs(small))
        assert (encoded(small), small.engine.stats().preemptions) == (20, 0)
    assert max(held) <= 8
    assert all(result.same_as(each) for result, each in zip(results, expected, strict=True))


def test_a_preempted_reply_is_the_same(folder, harness):
    def jobs(engine):
        return [job_for(engine, *each, max_tokens=200, cache_scope="long") for each in PROMPTS[:2]]

    expected = harness.run(*jobs(harness))
    layout = harness.backend.cache_layout
    size = (layout.sequence_pages(320, 80) + 2 * layout.state_pages) * layout.page_bytes
    settings = {"max_model_len": 320, "max_num_batched_tokens": 80, "kv_cache_memory_bytes": size}
    with Harness(folder, threads=1, **settings) as small:
        # Otherwise the first reply could end while the tower reads the second image.
        small.run(job_for(small, "Read", SECOND, cache_scope="long"))
        results = small.run(*jobs(small))
        assert small.engine.stats().preemptions
    assert all(result.same_as(each) for result, each in zip(results, expected, strict=True))


def test_a_stream_takes_a_step_between_any_two_pieces_of_one_image(harness):
    """With pieces of no length, the tower gives way before every range of tasks."""
    tokens_seen, go_on, stream = [], pieces.Pieces.go_on, harness.contexts[1]

    def watched(self):
        if not tokens_seen:
            harness.engine.submit(stream, job(random_prompt(8), max_tokens=50), lambda _: None)
        if len(tokens_seen) < 5:
            wait_until(lambda: len(harness.backend.lock._line) > 1)
            tokens_seen.append(harness.engine.stats().generation_tokens)
        go_on(self)

    with (
        mock.patch.object(pieces, "_LONGEST_SECONDS", 0),
        mock.patch.object(pieces.Pieces, "go_on", watched),
    ):
        harness.run(job_for(harness, FIRST, cache_scope="pieces"))
    wait_until(lambda: not harness.engine.is_busy)
    assert len(set(tokens_seen[1:])) == 4


def test_the_tower_stops_for_a_client_that_has_left(harness):
    started, left, go_on = threading.Event(), threading.Event(), pieces.Pieces.go_on

    def held(self):
        started.set()
        assert left.wait(DEADLINE)
        go_on(self)

    before, events = encoded(harness), queue.SimpleQueue()
    with mock.patch.object(pieces.Pieces, "go_on", held):
        leaving = job_for(harness, FIRST, cache_scope="x")
        harness.engine.submit(harness.contexts[1], leaving, events.put)
        assert started.wait(DEADLINE)
        harness.engine.withdraw(harness.contexts[1])
        left.set()
        [result] = harness.run(job_for(harness, SECOND, cache_scope="x"))
    assert ends_choice(result.events)
    assert encoded(harness) == before + 1
    assert events.empty()


def order_of_encoding(harness, jobs):
    """All jobs wait while the tower reads the first one's first image. Returns their numbers."""
    images, order, ended = harness.engine.images, [], queue.SimpleQueue()
    embeddings = images._embeddings

    def watched(wanted):
        if not order:
            for slot, each in enumerate(jobs[1:], 1):
                submit(slot, each)
            wait_until(lambda: len(images._waiting) == len(jobs) - 1)
        order.append(wanted.sequence.slot)
        return embeddings(wanted)

    def submit(slot, each):
        harness.engine.submit(harness.contexts[slot], each, lambda x: ended.put(ends_choice(x)))

    with mock.patch.object(images, "_embeddings", watched):
        submit(0, jobs[0])
        for _ in jobs:
            while not ended.get(timeout=DEADLINE):
                pass
    return order


def test_the_tower_serves_another_key_before_one_keys_backlog(harness):
    tenants = ["busy"] * 4 + ["other"]
    jobs = [job_for(harness, FIRST, tenant=x, cache_scope=f"f{i}") for i, x in enumerate(tenants)]
    assert order_of_encoding(harness, jobs) == [0, 4, 1, 2, 3]


def test_past_the_budget_only_the_oldest_prompt_gets_more_embeddings(harness):
    def order(scope):
        jobs = [job_for(harness, FIRST, SECOND, tenant=x, cache_scope=scope + x) for x in "abc"]
        return order_of_encoding(harness, jobs)

    assert order("roomy")[:3] == [0, 1, 2]
    with mock.patch.object(image_encoder, "_HELD_BYTES", 1):
        assert order("tight")[:3] == [0, 1, 0]


def test_a_step_without_memory_for_its_images_fails_only_its_requests(harness, alone):
    with mock.patch("llm.engine.core.media_inputs", side_effect=MemoryError):
        [result] = harness.run(job_for(harness, *PROMPTS[0], cache_scope="no memory"))
    assert isinstance(result.events[-1], Failed)
    [result] = harness.run(job_for(harness, *PROMPTS[0], cache_scope="no memory"))
    assert result.same_as(alone[0])


def test_a_tower_that_fails_fails_only_its_request(harness, alone):
    with mock.patch.object(harness.engine.images, "_encode", side_effect=MemoryError):
        [result] = harness.run(job_for(harness, FIRST, cache_scope="failing"))
    assert isinstance(result.events[-1], Failed)
    assert harness.run(job_for(harness, *PROMPTS[0], cache_scope="failing"))[0].same_as(alone[0])
