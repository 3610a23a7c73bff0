"""Drives a model runner by hand, with known texts and chosen chunks."""

import numpy as np

from llm.cache.manager import CacheManager
from llm.engine.sequence import Sequence
from llm.runner.executor import Executor
from llm.step import SPARE_LOGITS, Chunk, Floats, SamplePlan, SampleRequest, Tokens


class Stepper:
    """Takes the scheduler's place. It reuses no prefix, so every token is computed."""

    def __init__(self, runner: Executor) -> None:
        self.runner = runner
        self._cache = CacheManager(runner.traits.cache_layout, runner.capacity.pages, runner.slots)
        self._sequences: dict[int, Sequence] = {}

    def begin(self, slot: int, tokens: Tokens) -> None:
        """Gives a slot a new text, of which nothing is computed yet."""
        if slot in self._sequences:
            self._cache.release(self._sequences[slot])
        sequence = Sequence(self.runner.slots, slot, self.runner.traits.short_limit)
        sequence.reset(tokens)
        self._cache.attach(sequence)
        self._sequences[slot] = sequence

    def chunk(self, slot: int, length: int, logits: int = 1) -> Chunk:
        """The slot's next tokens. A single one after the first counts as decoding."""
        sequence = self._sequences[slot]
        return sequence.next_chunk(length, logits, is_prompt=length > 1 or not sequence.computed)

    def execute(self, *chunks: Chunk) -> None:
        """Starts a step, without waiting for its logits."""
        for chunk in chunks:
            if not self._cache.reserve(self._sequences[chunk.slot], chunk.start + chunk.length):
                raise MemoryError("the KV cache is too small for these texts")
        self.runner.step(self._cache.plan(list(chunks)), None)
        for chunk in chunks:
            self._cache.commit(self._sequences[chunk.slot], chunk.length)

    def step(self, *chunks: Chunk) -> Floats:
        """Runs a step, and returns the logits that its last chunk asks for."""
        self.execute(*chunks)
        end, slot = sum(chunk.logits for chunk in chunks), chunks[-1].slot
        reads = [SampleRequest(row, slot) for row in range(end - chunks[-1].logits, end)]
        # The slot may have had a request with penalties.
        return np.array(
            self.runner.step(None, SamplePlan(reads=reads, penalties={slot: None})).rows
        )

    def logits(self, tokens: Tokens) -> Floats:
        """The logits after each token of a text."""
        self.begin(0, tokens)
        sizes = [min(SPARE_LOGITS, len(tokens) - at) for at in range(0, len(tokens), SPARE_LOGITS)]
        return np.concatenate([self.step(self.chunk(0, size, size)) for size in sizes])
