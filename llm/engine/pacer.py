"""Sizes prompt chunks by their measured cost, so that running streams keep moving."""

import math
import sys

from llm.step import Chunk

# A step with prompt tokens may take as long as this many steps without.
DECODE_STEPS_PER_PROMPT_STEP = 12
# A reader notices a longer pause. A model that is too slow for it gets a few of its steps instead.
PAUSE_SECONDS = 0.12
_FEWEST_DECODE_STEPS = 4
# Smaller chunks would spend their time reading the weights.
MIN_CHUNK_TOKENS = 48
# Even when nobody else waits, since somebody may come.
MAX_STEP_SECONDS = 10.0


class Pacer:
    """Estimates how much prompt work a step can take.

    One unit of work is one token with no context. A token at position p costs 1 + p / break_even.
    """

    def __init__(self, break_even: float) -> None:
        self.max_step_seconds = MAX_STEP_SECONDS
        self._break_even = break_even
        self._work_per_second = self._decode_seconds = 0.0

    @property
    def allowance(self) -> float:
        """The work for a step that others wait for."""
        pause = max(PAUSE_SECONDS, _FEWEST_DECODE_STEPS * self._decode_seconds)
        seconds = min(
            DECODE_STEPS_PER_PROMPT_STEP * self._decode_seconds, pause, self.max_step_seconds
        )
        return seconds * self._work_per_second or 4 * MIN_CHUNK_TOKENS

    @property
    def full_allowance(self) -> float:
        """The work for a step that nobody else waits for."""
        return self.max_step_seconds * self._work_per_second or math.inf

    def work(self, start: int, length: int) -> float:
        return length * (1 + (start + length / 2) / self._break_even)

    def seconds(self, start: int, length: int) -> float:
        """How long these prompt tokens would take, or 0 before any have been measured."""
        return self.work(start, length) / self._work_per_second if self._work_per_second else 0

    def longest_chunk(self, start: int, allowance: float) -> int:
        """The inverse of `work`."""
        base = self._break_even + start
        length = math.sqrt(base * base + 2 * self._break_even * allowance) - base
        return max(MIN_CHUNK_TOKENS, int(min(length, sys.maxsize)))

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        if not any(chunk.is_prompt for chunk in chunks):
            self._decode_seconds = moved_towards(self._decode_seconds, seconds)
        elif sum(chunk.length for chunk in chunks if chunk.is_prompt) >= MIN_CHUNK_TOKENS:
            work = sum(self.work(chunk.start, chunk.length) for chunk in chunks)
            self._work_per_second = moved_towards(self._work_per_second, work / seconds)


def moved_towards(estimate: float, sample: float) -> float:
    """Updates a moving average. Samples are capped, so that one stalled step barely moves it."""
    return estimate + (min(sample, 2 * estimate) - estimate) / 4 if estimate else sample
