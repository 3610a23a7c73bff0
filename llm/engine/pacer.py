"""Sizes prompt chunks by their measured cost, so that running streams keep moving."""

import math
import sys

from llm.engine.rows import Chunk

PROMPT_SECONDS_PER_STEP = 0.3
# Smaller chunks would spend their time reading the weights.
MIN_CHUNK_TOKENS = 48


class Pacer:
    """Work is counted in tokens without context; `break_even` tokens of context double one."""

    def __init__(self, break_even: float) -> None:
        self._break_even = break_even
        self.allowance = float(4 * MIN_CHUNK_TOKENS)

    def work(self, start: int, length: int) -> float:
        return length * (1 + (start + length / 2) / self._break_even)

    def longest_chunk(self, start: int, allowance: float) -> int:
        """The inverse of `work`."""
        base = self._break_even + start
        length = math.sqrt(base * base + 2 * self._break_even * allowance) - base
        return max(MIN_CHUNK_TOKENS, int(min(length, sys.maxsize)))

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        if sum(chunk.length for chunk in chunks if chunk.is_prompt) >= MIN_CHUNK_TOKENS:
            work = sum(self.work(chunk.start, chunk.length) for chunk in chunks)
            self.allowance = (self.allowance + PROMPT_SECONDS_PER_STEP * work / seconds) / 2
