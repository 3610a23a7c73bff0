"""The scheduler over the cache manager, with every read checked against what was written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.engine.pacer import DECODE_STEPS_PER_PROMPT_STEP, MIN_CHUNK_TOKENS, Pacer
from llm.step import PAGE_TOKENS, Chunk
from tests.support.simulation import LAYOUTS, Simulation

MAX_LENGTH = 200

# Few distinct pages, so that prefixes are often shared.
prompts = st.builds(
    lambda pages, tail: [token for token in pages for _ in range(PAGE_TOKENS)] + tail,
    st.lists(st.integers(0, 1), max_size=3),
    st.lists(st.integers(0, 1), min_size=1, max_size=33),
)
requests = st.tuples(prompts, st.integers(1, 70), st.integers(0, 6), st.none() | st.integers(0, 9))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=45)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(0, 12),
    st.integers(1, 300),
    st.sampled_from([None, None, 70]),
    st.booleans(),
)
def test_nothing_leaks_nobody_starves_and_every_read_is_right(
    layout, requests, spare_pages, budget, short_limit, runs_ahead
):
    pages = LAYOUTS[layout].sequence_pages(MAX_LENGTH, budget) + spare_pages
    simulation = Simulation(len(requests), pages, budget, MAX_LENGTH, layout, short_limit)
    step = simulation.step_running_ahead if runs_ahead else simulation.step
    for slot, (prompt, max_tokens, steps, cancelled) in enumerate(requests):
        simulation.add(slot, prompt, max_tokens)
        for _ in range(steps):
            if simulation.open:
                step()
        if cancelled in simulation.open:
            simulation.remove(cancelled)
    for _ in range(2 * len(requests) * MAX_LENGTH):
        if simulation.open:
            step()
    pool = simulation.cache.pool
    assert not simulation.open
    assert pool.used == 0
    assert sorted(pool.allocate(pool.size).pages) == list(range(pool.size))


def test_the_newest_request_is_preempted_and_resumes_first():
    simulation = Simulation(3, pages=2, budget=100)
    old, new, late = (simulation.add(slot, [slot] * 32, 5) for slot in range(3))
    simulation.step()
    assert [chunk.slot for chunk in simulation.step()] == [old.slot]
    assert list(simulation.scheduler.waiting) == [new, late]


def test_a_paused_sequence_holds_nobody_up_even_when_preempted():
    simulation = Simulation(3, pages=2, budget=100)
    _, paused = (simulation.add(slot, [slot] * 32, 2) for slot in range(2))
    simulation.step()
    paused.paused = True
    simulation.step()
    late = simulation.add(2, [2], 1)
    assert [chunk.slot for chunk in simulation.scheduler.schedule().chunks] == [late.slot]


def test_a_long_prompt_is_paced_only_while_others_stream():
    simulation = Simulation(2, pages=200, budget=2048, max_length=4000)
    simulation.add(0, [1], max_tokens=3)
    simulation.step()
    simulation.add(1, [2] * 3000, max_tokens=1)
    lengths = [simulation.step()[-1].length for _ in range(3)]
    assert max(lengths[:2]) < 200
    assert lengths[2] == 2048


def test_a_long_prompt_is_paced_while_a_stream_waits_for_its_grammar():
    simulation = Simulation(2, pages=200, budget=2048, max_length=4000)
    stream = simulation.add(0, [1], max_tokens=3)
    simulation.step()
    stream.paused = True
    simulation.add(1, [2] * 3000, max_tokens=1)
    assert simulation.scheduler.schedule().chunks[-1].length < 200


def test_the_pacer_learns_the_cost_and_counts_context():
    pacer = Pacer(break_even=1000)
    for _ in range(20):
        pacer.observe([Chunk(0, 0, 500, 0, True)], DECODE_STEPS_PER_PROMPT_STEP * 0.01)
        pacer.observe([Chunk(0, 500, 1, 1, False)], 0.01)
    assert pacer.longest_chunk(0, pacer.allowance) == pytest.approx(500, abs=1)
    assert pacer.longest_chunk(5000, pacer.allowance) == pytest.approx(103, abs=1)
    assert pacer.longest_chunk(10**6, pacer.allowance) == MIN_CHUNK_TOKENS


@pytest.mark.parametrize(("decode", "paced"), [(0.002, 0.024), (0.02, 0.12), (0.5, 2), (5, 10)])
def test_a_stream_pauses_briefly_unless_its_model_is_slow(decode, paced):
    pacer = Pacer(break_even=float("inf"))
    pacer.observe([Chunk(0, 0, 1000, 0, True)], 1)
    pacer.observe([Chunk(0, 1000, 1, 1, False)], decode)
    assert pacer.allowance == pytest.approx(1000 * paced)
