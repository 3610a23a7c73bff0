"""Lets a short prompt cut a long prompt's step short, where it would have to wait for its end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llm.fairness import is_much_shorter
from llm.step import Chunk, SlotTable


class StepInterrupter:
    """Ends a step early by marking its slots as abandoned for a moment. Its work is lost."""

    def __init__(self, slots: SlotTable) -> None:
        self._abandoned = slots.abandoned
        self._lock = threading.Lock()
        self._chunks: list[Chunk] = []
        self._interrupted: list[int] = []

    @contextmanager
    def allowing(self, chunks: list[Chunk]) -> Iterator[None]:
        """For the engine's thread, while it executes these chunks."""
        self._chunks = chunks
        try:
            yield
        finally:
            with self._lock:
                self._chunks = []

    def make_way_for(self, prompt_tokens: int) -> None:
        """From any thread."""
        with self._lock:
            if self._chunks and is_much_shorter(prompt_tokens, self._chunks[0].length):
                self._interrupted = [chunk.slot for chunk in self._chunks]
                self._abandoned[self._interrupted] = True

    def take_interrupted(self) -> list[int]:
        """Returns the slots of the last step if it was interrupted. They can run again."""
        slots, self._interrupted = self._interrupted, []
        if slots:
            self._abandoned[slots] = False
        return slots
