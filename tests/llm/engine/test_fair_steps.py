"""How a step's tokens are shared between tenants, and between short prompts and long ones."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.engine.pacer import MAX_STEP_SECONDS
from llm.step import Chunk
from tests.support.simulation import LAYOUTS, Simulation, text


def simulation_of(slots, pages=2000, budget=2048, layout="paged"):
    return Simulation(slots, pages, budget, max_length=12_000, layout=layout)


def steps_to_first_token(simulation, sequence):
    return next(n for n in range(1, 999) if simulation.step() and sequence.generated)


def prompt_slots(chunks):
    return [chunk.slot for chunk in chunks if chunk.is_prompt]


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_short_prompt_behind_long_ones_is_in_the_next_step_and_that_step_is_small(tenant):
    simulation = simulation_of(4)
    for slot in range(3):
        simulation.add(slot, text(8000, slot), 1)
    assert [chunk.length for chunk in simulation.step()] == [2048]
    short = simulation.add(3, text(10, 3), 1, tenant=tenant)
    chunks = simulation.step()
    assert short.generated
    assert sum(chunk.length for chunk in chunks) < 200
    assert [chunk.length for chunk in simulation.step()] == [2048]


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    simulation = simulation_of(2)
    _, history = simulation.run(text(5000, 0), 3)
    simulation.add(0, text(8000, 1), 1)
    simulation.step()
    assert steps_to_first_token(simulation, simulation.add(1, history + text(20, 2), 1)) == 1


def test_prompts_of_one_size_and_tenant_keep_their_order():
    simulation = simulation_of(3)
    for slot, length in enumerate([3000, 2500, 2000]):
        simulation.add(slot, text(length, slot), 1)
    slots = [slot for _ in range(4) for slot in prompt_slots(simulation.step())]
    assert slots == [0, 0, 1, 1, 2, 2]


def test_endless_short_prompts_leave_a_long_one_half_of_the_work():
    simulation, work = simulation_of(9), Counter()
    long = simulation.add(0, text(3000, 0), 1)
    while long.tokens_left > 600:  # The last of it is not long any more.
        for slot in set(range(1, 9)) - simulation.open.keys():
            simulation.add(slot, text(100, work.total() + slot), 1)
        for chunk in simulation.step():
            work[chunk.slot == 0] += simulation.scheduler.pacer.work(chunk.start, chunk.length)
    assert work[True] == pytest.approx(work[False], rel=0.1)


def test_tenants_get_equal_work_however_many_prompts_each_has():
    simulation, tokens = simulation_of(9, budget=256), Counter()
    for slot in range(8):
        simulation.add(slot, text(2000, slot), 1, tenant="heavy")
    light = simulation.add(8, text(2000, 8), 1, tenant="light")
    while not light.generated:
        tokens.update({chunk.slot == 8: chunk.length for chunk in simulation.step()})
    assert tokens[False] == pytest.approx(2000, abs=256)


def test_priority_orders_only_a_tenants_own_prompts():
    simulation = simulation_of(3, budget=100)
    for slot, (tenant, priority) in enumerate([("a", 9), ("b", 0), ("b", -1)]):
        simulation.add(slot, text(100, slot), 1, tenant=tenant, priority=priority)
    assert [prompt_slots(simulation.step()) for _ in range(3)] == [[0], [2], [1]]


def test_the_tenant_with_the_most_tokens_is_preempted():
    simulation = simulation_of(3, pages=5)
    _, heavy = (simulation.add(slot, text(64, slot), 5, tenant="heavy") for slot in range(2))
    simulation.add(2, text(20, 2), 5, tenant="light")
    simulation.step()
    simulation.step()
    assert simulation.scheduler.waiting == [heavy]


def test_a_short_prompt_passes_one_that_waits_for_pages_only_while_older_requests_run():
    simulation = simulation_of(4, pages=40)
    simulation.add(0, text(700, 0), 99)
    simulation.step()
    blocked = simulation.add(1, text(1270, 1), 1)
    for step in range(60):  # Each short one lasts for four steps, so one is always open.
        if step % 2 == 0 and (slot := 2 + step // 2 % 2) not in simulation.open:
            simulation.add(slot, text(40, step), 4)
        simulation.step()
        if step == 40:
            assert len(simulation.scheduler.running) == 3
            assert simulation.scheduler.waiting == [blocked]
            simulation.remove(0)
    assert blocked.generated


def test_a_step_that_nobody_waits_for_is_capped_by_measured_time():
    simulation = simulation_of(1)
    pacer = simulation.scheduler.pacer
    pacer.observe([Chunk(0, 0, 300, 0, True)], seconds=MAX_STEP_SECONDS)
    simulation.add(0, text(8000, 0), 1)
    assert simulation.step()[0].length == pytest.approx(300, abs=1)


requests = st.tuples(
    st.sampled_from([5, 40, 150, 600, 700]),
    st.integers(1, 12),
    st.sampled_from("ab"),
    st.integers(-1, 0),
    st.integers(0, 3),
)


@pytest.mark.parametrize("layout", ["paged", "window", "all_three"])
@settings(max_examples=15)
@given(st.lists(requests, min_size=2, max_size=5), st.integers(0, 20), st.integers(60, 400))
def test_with_several_prompts_part_way_all_finish_and_every_read_is_right(
    layout, requests, spare_pages, budget
):
    pages = LAYOUTS[layout].sequence_pages(712, budget) + spare_pages
    simulation = simulation_of(len(requests), pages, budget, layout)
    for slot, (length, max_tokens, tenant, priority, steps) in enumerate(requests):
        simulation.add(slot, text(length, slot % 2), max_tokens, tenant=tenant, priority=priority)
        for _ in range(steps):
            if simulation.open:
                simulation.step()
    for _ in range(500):
        if simulation.open:
            simulation.step()
    assert not simulation.open
    assert simulation.cache.pool.used == 0
