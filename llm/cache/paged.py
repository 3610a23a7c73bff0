"""Keys and values that are kept for the whole text."""

from collections import deque
from dataclasses import dataclass, field

from llm.cache.group import CachedSequence, Find, StateGroup
from llm.cache.layout import GroupLayout
from llm.cache.pages import Entry, PagePool
from llm.step import PAGE_TOKENS, SlotTable, pages_for


@dataclass(slots=True)
class HeldPages:
    """A sequence's entries, in the order of its text."""

    end: int  # The index after the last one's.
    fork: int  # Where the sequence leaves the prefix that it shares with others.
    entries: deque[Entry] = field(default_factory=deque)
    # The last few that a window has released, and that a resumed reply would read.
    just_released: deque[Entry] = field(default_factory=deque)


class PagedGroup(StateGroup):
    def __init__(self, layout: GroupLayout, pool: PagePool, slots: SlotTable) -> None:
        super().__init__(layout, pool)
        self._tables = slots.page_tables[layout.first_table :][: layout.entry_pages]
        self._held: dict[int, HeldPages] = {}

    @property
    def held_entries(self) -> int:
        return sum(len(held.entries) for held in list(self._held.values()))

    def longest_hit(self, sequence: CachedSequence, limit: int, find: Find) -> int:
        misses = (i for i in range(limit) if not find(self._key(sequence, i)))
        return next(misses, limit)

    def first_entry(self, pages: int) -> int:
        return self._first_needed(pages * PAGE_TOKENS)

    def attach(self, sequence: CachedSequence, fork: int) -> None:
        first = self._first_needed(sequence.computed)
        self._held[sequence.slot] = HeldPages(end=first, fork=fork)
        hits = range(first, sequence.computed // PAGE_TOKENS)
        self._append(sequence.slot, [self._pool.retain(self._key(sequence, i)) for i in hits])

    def missing_entries(self, sequence: CachedSequence, end: int, is_draft: bool) -> int:
        held, tokens = self._held[sequence.slot].end, self._reserved_tokens(sequence, end)
        return pages_for(tokens) - held if tokens > held * PAGE_TOKENS else 0

    def reserve(self, sequence: CachedSequence, end: int, is_draft: bool) -> None:
        missing = range(self.missing_entries(sequence, end, is_draft))
        self._append(sequence.slot, [self._pool.allocate(self.layout.entry_pages) for _ in missing])

    def commit(self, sequence: CachedSequence, start: int) -> None:
        for index in range(start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
            held = self._held[sequence.slot]
            entry = self._pool.publish(held.entries[index - held.end], self._key(sequence, index))
            held.entries[index - held.end] = entry
            self._tables[:, sequence.slot, index] = entry.pages

    def release(self, sequence: CachedSequence) -> None:
        # Tail first, so that a prefix is evicted after everything that depends on it.
        for entry in reversed(self._held.pop(sequence.slot).entries):
            self._pool.release(entry)

    def _first_needed(self, position: int) -> int:
        """The index of the first entry that the token at this position reads."""
        return 0

    def _reserved_tokens(self, sequence: CachedSequence, end: int) -> int:
        """A prompt takes all its pages at its start, so that later requests cannot take them."""
        return max(end, sequence.length)

    def _append(self, slot: int, entries: list[Entry]) -> None:
        if not entries:
            return
        held = self._held[slot]
        start, held.end = held.end, held.end + len(entries)
        self._tables[:, slot, start : held.end].T[:] = [entry.pages for entry in entries]
        held.entries += entries
