"""Where a request resumes on a model whose state cannot be rewound, or is freed behind a window."""

import pytest

from llm.cache.recurrent import PROMPT_SNAPSHOT_INTERVAL
from tests.support.simulation import LAYOUTS, Simulation, text

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def roomy(layout, slots=1):
    return Simulation(slots, pages=2000, budget=512, max_length=3000, layout=layout)


def full_of_old_prompts(layout):
    """As on a server that has run for a while: every new page evicts an old one."""
    simulation = Simulation(1, pages=110, budget=64, max_length=1000, layout=layout)
    for seed in range(40):
        simulation.run(text(100, 1000 + seed), 1)
    return simulation


@pytest.mark.parametrize("dropped", ["nothing", "the end of the reply", "the reasoning"])
def test_the_next_turn_resumes_within_64_tokens_even_in_a_full_cache(layout, dropped):
    simulation, prompt = full_of_old_prompts(layout), text(97, 0)
    _, whole = simulation.run(prompt, 230)
    for turn in range(1, 4):
        kept = {
            "nothing": len(whole),
            "the end of the reply": len(whole) - 20,
            "the reasoning": len(prompt) - 4,
        }[dropped]
        prompt = whole[:kept] + text(30 + turn, turn)
        cached, whole = simulation.run(prompt, 150 + turn)
        assert kept - 64 <= cached <= kept


def test_with_room_a_turn_resumes_anywhere_in_the_reply(layout):
    simulation = roomy(layout)
    _, whole = simulation.run(text(50, 0), 400)
    assert simulation.run(whole[:211] + text(9, 1), 1)[0] == 192


def test_a_long_document_with_another_question_resumes_at_an_interval_and_then_at_the_fork(layout):
    simulation, document = roomy(layout), text(1500, 0)
    cached = [simulation.run(document + text(200, seed), 1)[0] for seed in (1, 2, 3)]
    assert cached[1] >= PROMPT_SNAPSHOT_INTERVAL
    # Without any pages of keys, nothing shows where two prompts part.
    assert cached[2] == (PROMPT_SNAPSHOT_INTERVAL if layout == "recurrent" else 1472)


def test_the_choices_for_one_prompt_compute_it_once(layout):
    simulation = roomy(layout, slots=3)
    choices = [simulation.add(slot, text(300, 0), 2) for slot in range(3)]
    while simulation.open:
        simulation.step()
    assert [choice.cached_tokens for choice in choices] == [0, 288, 288]
