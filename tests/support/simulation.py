"""The scheduler and the cache manager, against a model of what every page holds."""

import random

import numpy as np

from llm.cache.layout import CacheLayout
from llm.cache.manager import CacheManager
from llm.cache.specs import KvState, RecurrentState, Window
from llm.engine.pacer import Pacer
from llm.engine.proposers.ngram import NgramProposer
from llm.engine.scheduler import Scheduler
from llm.engine.sequence import Sequence
from llm.fairness import is_much_shorter
from llm.step import PAGE_TOKENS, PENDING, SlotTable

PAGE_BYTES = 1024


def kv(window=None):
    return KvState(kv_heads=1, key_dim=8, value_dim=8, window=window)


def layout_of(*states):
    return CacheLayout(states, lambda state: PAGE_BYTES)


def recurrent():
    return RecurrentState(pieces=3, piece_floats=PAGE_BYTES // 4)


LAYOUTS = {
    "paged": layout_of(kv()),
    "window": layout_of(kv(Window(40))),
    "sliding_and_full": layout_of(kv(Window(40)), kv(Window(40)), kv()),
    "chunked_and_full": layout_of(kv(Window(80, is_chunked=True)), kv()),
    "recurrent": layout_of(recurrent()),
    "hybrid": layout_of(recurrent(), kv()),
    "all_three": layout_of(recurrent(), kv(Window(33)), kv()),
}


def text(length, seed):
    return random.Random(seed).choices(range(2, 99), k=length)


class Simulation:
    """A page holds, for each token, a hash of all that the token's state depends on."""

    def __init__(self, count, pages, budget, max_length=200, layout="paged", short_limit=None):
        self.layout = LAYOUTS.get(layout, layout)
        self.slots = SlotTable(count, max_length, vocab_size=2, tables=self.layout.tables)
        self.cache = CacheManager(self.layout, pages, self.slots)
        self.scheduler = Scheduler(self.cache, budget, Pacer(break_even=1000), [NgramProposer()])
        self.budget, self.short_limit = budget, short_limit
        self.open, self.memory, self.ahead = {}, {}, []
        self.is_in_order = not short_limit  # Until a request comes that may pass or be passed.

    def add(self, slot, prompt, max_tokens, tenant="", priority=0):
        sequence = Sequence(self.slots, slot, self.short_limit)
        sequence.reset(np.array(prompt, np.int32), max_tokens=max_tokens)
        sequence.tenant, sequence.priority = tenant, priority
        self.is_in_order &= not (tenant or priority or is_much_shorter(1, len(prompt)))
        self.open[slot] = (sequence, max_tokens)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, slot):
        self.scheduler.remove(self.open.pop(slot)[0])

    def run(self, prompt, max_tokens, slot=0):
        """Serves one request to its end. Returns how much of it was cached, and its whole text."""
        sequence = self.add(slot, prompt, max_tokens)
        while slot in self.open:
            self.step()
        return sequence.cached_tokens, self.text_of(sequence)

    def text_of(self, sequence):
        return np.concatenate(sequence.prompt_and_reply()).tolist()

    def step(self):
        chunks, states, _ = self.scheduler.schedule()
        assert 0 < sum(chunk.length for chunk in chunks) <= self.budget
        if self.is_in_order:
            assert chunks[0].slot == min(self.open), "the oldest request always runs"
        assert {s.slot for s in self.scheduler.running if s.is_decoding} <= {c.slot for c in chunks}
        self._compute(chunks, states)
        for chunk in chunks:
            self._apply(chunk)
        return chunks

    def step_running_ahead(self):
        """The next step is planned and computed before this one's tokens join their sequences."""
        self.scheduler.proposers = []
        if not (chunks := self.ahead):
            chunks, states, _ = self.scheduler.schedule()
            self._compute(chunks, states)
        sampled = []
        for chunk in (each for each in chunks if each.slot in self.open):
            sequence, _ = self.open[chunk.slot]
            self.cache.commit(sequence, chunk.length)
            sampled += [sequence] * chunk.logits
        self.ahead, states, _ = self.scheduler.schedule_ahead()
        assert sum(chunk.length for chunk in self.ahead) <= self.budget
        for slot, start in ((chunk.slot, chunk.start) for chunk in self.ahead):
            if self.slots.tokens[slot, start] == PENDING:
                assert self.open[slot][0] in sampled
                self.slots.tokens[slot, start] = start % 7 % 2
        self._compute(self.ahead, states)
        for sequence in sampled:
            sequence.append(sequence.length % 7 % 2)
            if sequence.generated == self.open[sequence.slot][1]:
                self.remove(sequence.slot)
        for chunk in self.ahead:
            length = self.open[chunk.slot][0].length
            assert chunk.is_long == bool(self.short_limit and length > self.short_limit)

    def _compute(self, chunks, states):
        pairs = list(zip(chunks, states or [None] * len(chunks), strict=True))
        # A kernel may write before another reads, so nothing that is read may be written.
        for chunk, chunk_states in pairs:
            self.memory.update(self._written(chunk, chunk_states))
        for chunk, chunk_states in pairs:
            for place, content in [
                *self._written(chunk, chunk_states),
                *self._read(chunk, chunk_states),
            ]:
                assert self.memory[place] == content

    def _apply(self, chunk):
        sequence, max_tokens = self.open[chunk.slot]
        assert chunk.is_long == bool(self.short_limit and sequence.length > self.short_limit)
        guesses = [] if chunk.is_prompt else sequence.draft[: chunk.length - 1]
        self.cache.commit(sequence, chunk.length - len(guesses))
        for guess in [*guesses, None] if chunk.logits else []:
            token = sequence.length % 7 % 2
            sequence.append(token)
            if token != guess:
                break
            self.cache.commit(sequence, 1)
        self.cache.discard_uncommitted(sequence)
        assert sequence.generated <= max_tokens
        if sequence.generated == max_tokens:
            self.remove(chunk.slot)

    def _histories(self, chunk):
        histories = [hash(chunk.is_long)]
        for token in self.slots.tokens[chunk.slot, : chunk.start + chunk.length].tolist():
            histories.append(hash((histories[-1], token)))
        return histories

    def _written(self, chunk, states):
        histories = self._histories(chunk)
        yield from self._keys(chunk, histories, lambda window: chunk.start)
        if states:
            assert chunk.start + chunk.length in states.targets
            for position, pages in states.targets.items():
                assert chunk.start < position <= chunk.start + chunk.length
                yield from _state(pages, histories[position])

    def _read(self, chunk, states):
        histories = self._histories(chunk)

        def first(window):
            return max(0, window.first_visible(chunk.start)) if window else 0

        yield from self._keys(chunk, histories, first)
        if states:
            assert (states.source is None) == (chunk.start == 0)
            yield from _state(states.source or [], histories[chunk.start])

    def _keys(self, chunk, histories, first):
        for state, placement in self.layout.placements.items():
            if isinstance(state, KvState):
                table, _ = placement.locate()
                pages = self.slots.page_tables[table, chunk.slot].tolist()
                for at in range(first(state.window), chunk.start + chunk.length):
                    yield (pages[at // PAGE_TOKENS], at % PAGE_TOKENS), (table, histories[at + 1])


def _state(pages, history):
    for index, page in enumerate(pages):
        yield from (((page, at), ("state", index, history)) for at in range(PAGE_TOKENS))
