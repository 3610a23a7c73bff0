"""The scheduler and block pool, against a model of what every block of the cache holds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.cache.pages import BlockPool
from llm.engine.pacer import DECODE_STEPS_PER_PROMPT_STEP, MIN_CHUNK_TOKENS, Pacer
from llm.engine.scheduler import Scheduler
from llm.engine.sequence import Sequence
from llm.step import PAGE_TOKENS, Chunk, SlotTable, pages_for

MAX_LENGTH = 200


class Simulation:
    def __init__(self, count, blocks, budget, max_length=MAX_LENGTH):
        self.rows = SlotTable(count, max_length, vocab_size=2)
        self.scheduler = Scheduler(
            BlockPool(blocks), budget, Pacer(break_even=1000), speculates=True
        )
        self.budget = budget
        self.open = {}
        self.cache = {}

    def add(self, row, prompt, max_tokens):
        sequence = Sequence(self.rows, row)
        sequence.reset(np.array(prompt, np.int32), max_tokens=max_tokens)
        self.open[row] = (sequence, max_tokens)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, row):
        self.scheduler.remove(self.open.pop(row)[0])

    def entries(self, row, end):
        """Each position's place in the cache, and the history that its KV depends on."""
        history = 0
        for position, token in enumerate(self.rows.tokens[row, :end].tolist()):
            history = hash((history, token))
            block = self.rows.block_tables[row, position // PAGE_TOKENS]
            yield (block, position % PAGE_TOKENS), history

    def step(self):
        chunks = self.scheduler.schedule()
        assert 0 < sum(chunk.length for chunk in chunks) <= self.budget
        assert chunks[0].row == min(self.open), "the oldest request always runs"
        assert {s.row for s in self.scheduler.running if s.is_decoding} <= {c.row for c in chunks}
        for chunk in chunks:
            self.cache.update(
                list(self.entries(chunk.row, chunk.start + chunk.length))[chunk.start :]
            )
        for chunk in chunks:
            for place, history in self.entries(chunk.row, chunk.start + chunk.length):
                assert self.cache[place] == history
            sequence, max_tokens = self.open[chunk.row]
            guesses = [] if chunk.is_prompt else sequence.draft[: chunk.length - 1]
            self.scheduler.advance(sequence, chunk.length - len(guesses))
            for guess in [*guesses, None] if chunk.logits else []:
                token = sequence.length % 7 % 2
                sequence.append(token)
                if token != guess:
                    break
                self.scheduler.advance(sequence, 1)
            assert sequence.generated <= max_tokens
            if sequence.generated == max_tokens:
                self.remove(chunk.row)
        held = {block for sequence, _ in self.open.values() for block in sequence.blocks}
        assert self.scheduler.blocks.used == len(held)
        return chunks


# Few distinct blocks, so that prefixes are often shared.
prompts = st.builds(
    lambda blocks, tail: [token for token in blocks for _ in range(PAGE_TOKENS)] + tail,
    st.lists(st.integers(0, 1), max_size=3),
    st.lists(st.integers(0, 1), min_size=1, max_size=33),
)
requests = st.tuples(prompts, st.integers(1, 70), st.integers(0, 6), st.none() | st.integers(0, 9))


@settings(max_examples=80)
@given(st.lists(requests, min_size=1, max_size=8), st.integers(0, 6), st.integers(1, 300))
def test_nothing_leaks_nobody_starves_and_every_read_is_right(requests, spare_blocks, budget):
    simulation = Simulation(len(requests), pages_for(MAX_LENGTH) + spare_blocks, budget)
    for row, (prompt, max_tokens, steps, cancelled) in enumerate(requests):
        simulation.add(row, prompt, max_tokens)
        for _ in range(steps):
            if simulation.open:
                simulation.step()
        if cancelled in simulation.open:
            simulation.remove(cancelled)
    for _ in range(len(requests) * MAX_LENGTH):
        if simulation.open:
            simulation.step()
    pool = simulation.scheduler.blocks
    assert not simulation.open
    assert sorted(pool.take([], pool.size)) == list(range(pool.size))


def test_the_newest_request_is_preempted_and_resumes_first():
    simulation = Simulation(3, blocks=2, budget=100)
    old, new, late = (simulation.add(row, [row] * 32, 5) for row in range(3))
    simulation.step()
    assert [chunk.row for chunk in simulation.step()] == [old.row]
    assert list(simulation.scheduler.waiting) == [new, late]


def test_a_paused_sequence_holds_nobody_up_even_when_preempted():
    simulation = Simulation(3, blocks=2, budget=100)
    _, paused = (simulation.add(row, [row] * 32, 2) for row in range(2))
    simulation.step()
    paused.paused = True
    simulation.step()
    late = simulation.add(2, [2], 1)
    assert [chunk.row for chunk in simulation.scheduler.schedule()] == [late.row]


def test_a_long_prompt_is_paced_only_while_others_stream():
    simulation = Simulation(2, blocks=200, budget=2048, max_length=4000)
    simulation.add(0, [1], max_tokens=3)
    simulation.step()
    simulation.add(1, [2] * 3000, max_tokens=1)
    lengths = [simulation.step()[-1].length for _ in range(3)]
    assert max(lengths[:2]) < 200
    assert lengths[2] == 2048


def test_a_long_prompt_is_paced_while_a_stream_waits_for_its_grammar():
    simulation = Simulation(2, blocks=200, budget=2048, max_length=4000)
    stream = simulation.add(0, [1], max_tokens=3)
    simulation.step()
    stream.paused = True
    simulation.add(1, [2] * 3000, max_tokens=1)
    assert simulation.scheduler.schedule()[-1].length < 200


def test_the_pacer_learns_the_cost_and_counts_context():
    pacer = Pacer(break_even=1000)
    for _ in range(20):
        pacer.observe([Chunk(0, 0, 500, 0, True)], DECODE_STEPS_PER_PROMPT_STEP * 0.01)
        pacer.observe([Chunk(0, 500, 1, 1, False)], 0.01)
    assert pacer.longest_chunk(0, pacer.allowance) == pytest.approx(500, abs=1)
    assert pacer.longest_chunk(5000, pacer.allowance) == pytest.approx(103, abs=1)
    assert pacer.longest_chunk(10**6, pacer.allowance) == MIN_CHUNK_TOKENS


def test_blocks_go_out_empty_first_then_untouched_then_cached_tail_first():
    pool = BlockPool(4)
    blocks = pool.take([], 3)
    pool.publish(0, b"head")
    pool.publish(1, b"tail")
    pool.release(blocks)
    assert pool.take([], 3) == [2, 3, 1]
    assert (pool.find(b"head"), pool.find(b"tail")) == (0, None)
    assert pool.take([0], 1) is None
