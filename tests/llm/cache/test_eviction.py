"""What other work may push out of a hybrid model's cache, and what it may not."""

from unittest import mock

from llm.cache.specs import RecurrentState
from tests.support.simulation import PAGE_BYTES, Simulation, kv, layout_of, text

# As in real models, one state is as large as the keys of many tokens.
LAYOUT = layout_of(RecurrentState(pieces=20, piece_floats=PAGE_BYTES // 4), kv())


def simulation_of(pages, budget=512, slots=2):
    return Simulation(slots, pages, budget, max_length=3000, layout=LAYOUT)


def test_a_conversation_keeps_a_shared_prefix_that_it_had_to_compute_again():
    simulation, system = simulation_of(pages=330), text(600, 0)
    simulation.run(system + text(100, 1), 1)
    sequence = simulation.add(0, system + text(100, 2), 1500)
    for seed in range(10, 40):
        simulation.run(text(100, seed), 1, slot=1)
    while simulation.open:
        simulation.step()
    whole = simulation.text_of(sequence)
    assert simulation.run(whole + text(9, 3), 1)[0] >= len(whole) - 64


def test_drafts_leave_a_small_cache_the_snapshots_of_their_own_prompt():
    simulation, prompt = simulation_of(pages=64 + 6 * 20), text(900, 0)
    simulation.run(prompt, 300)
    assert simulation.run(prompt[:-2] + text(9, 1), 1)[0] == 896


def test_small_chunks_leave_no_more_snapshots_than_large_ones():
    def cached_pages(budget):
        simulation = simulation_of(pages=3000, budget=budget)
        simulation.run(text(1500, 0), 1)
        return simulation.cache.pool.size - simulation.cache.pool.unneeded

    assert cached_pages(48) == cached_pages(2048) == 1500 // 32 + 3 * 20


def test_a_step_that_is_planned_twice_leaks_no_state():
    simulation = simulation_of(pages=43)
    simulation.add(0, text(10, 0), 5)
    assert simulation.scheduler.schedule() == simulation.scheduler.schedule()
    simulation.remove(0)
    assert simulation.cache.pool.used == 0


def test_a_request_that_does_not_fit_is_not_looked_up_on_every_step():
    simulation = simulation_of(pages=70)
    simulation.add(0, text(10, 0), 100)
    waiting = simulation.add(1, text(500, 1), 1)
    with mock.patch.object(simulation.cache, "attach", wraps=simulation.cache.attach) as attach:
        while simulation.open:
            simulation.step()
    assert waiting.generated == 1
    assert attach.call_count == 3
