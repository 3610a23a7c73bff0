"""Recurrent state, which cannot be rewound, and the snapshots of it that prefix hits resume from.

A step reads one entry and writes others, and never changes one in place. Commit then picks which
of them stands. So a rejected draft or an abandoned step harms nothing, and a snapshot is only an
entry that is kept rather than reused.
"""

from collections import deque
from dataclasses import dataclass, field

from llm.cache.group import RESUME_POINTS, CachedSequence, Find, StateGroup, resume_points
from llm.cache.layout import GroupLayout
from llm.cache.pages import Entry, PagePool
from llm.step import PAGE_TOKENS, ChunkStates

# A prompt that leaves a cached one at a new place recomputes at most this many shared tokens.
PROMPT_SNAPSHOT_INTERVAL = 1024


@dataclass(slots=True)
class _HeldStates:
    fork: int
    current: Entry | None  # None before the first token.
    targets: dict[int, Entry] = field(default_factory=dict)  # By the position that they follow.
    # The next step's target. Holding it keeps newcomers from taking its pages between steps.
    spare: Entry | None = None
    reply_snapshots: deque[Entry] = field(default_factory=deque)  # Known, but not held.

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.current, self.spare, *self.targets.values()) if entry]


class RecurrentGroup(StateGroup):
    def __init__(self, layout: GroupLayout, pool: PagePool) -> None:
        super().__init__(layout, pool)
        self._held: dict[int, _HeldStates] = {}

    @property
    def held_entries(self) -> int:
        return sum(len(held.entries) for held in list(self._held.values()))

    def longest_hit(self, sequence: CachedSequence, limit: int, find: Find) -> int:
        hits = (n for n in range(limit, 0, -1) if find(self._key(sequence, n - 1)))
        return next(hits, 0)

    def first_entry(self, pages: int) -> int:
        return pages - 1

    def attach(self, sequence: CachedSequence, fork: int) -> None:
        pages = sequence.computed // PAGE_TOKENS
        current = self._pool.retain(self._key(sequence, pages - 1)) if pages else None
        self._held[sequence.slot] = _HeldStates(fork=fork, current=current)

    def missing_entries(self, sequence: CachedSequence, end: int, is_draft: bool) -> int:
        held = self._held[sequence.slot]
        missing = len(self._unreserved(sequence, end, is_draft))
        if held.spare:
            return max(0, missing - 1)
        return missing if held.current else missing + 1

    def reserve(self, sequence: CachedSequence, end: int, is_draft: bool) -> None:
        held = self._held[sequence.slot]
        for position in self._unreserved(sequence, end, is_draft):
            held.targets[position], held.spare = held.spare or self._allocate(), None
        if not (held.current or held.spare):
            held.spare = self._allocate()

    def reserve_snapshots(self, sequence: CachedSequence, end: int) -> None:
        """Adds targets inside a prompt's chunk, where there is room for them."""
        held = self._held[sequence.slot]
        for position in self._prompt_snapshots(sequence):
            is_new = sequence.computed < position < end and position not in held.targets
            if is_new and self._pool.available >= self.layout.entry_pages:
                held.targets[position] = self._allocate()

    def chunk_states(self, slot: int) -> ChunkStates:
        held = self._held[slot]
        targets = {position: entry.pages for position, entry in held.targets.items()}
        return ChunkStates(held.current.pages if held.current else None, targets)

    def commit(self, sequence: CachedSequence, start: int) -> None:
        held = self._held[sequence.slot]
        for position in sorted(at for at in held.targets if at <= sequence.computed):
            if held.current:
                self._retire(held, held.current)
            held.current = held.targets.pop(position)
            is_reply = position >= sequence.prompt_length
            if position % PAGE_TOKENS or not (
                is_reply or position in self._prompt_snapshots(sequence)
            ):
                continue
            key = self._key(sequence, position // PAGE_TOKENS - 1)
            held.current = self._pool.publish(held.current, key)
            if position > sequence.prompt_length:
                self._note_reply_snapshot(held, held.current)

    def discard_targets(self, sequence: CachedSequence) -> None:
        """Drops the states that followed tokens which were not committed."""
        held = self._held[sequence.slot]
        while held.targets:
            self._retire(held, held.targets.popitem()[1])

    def release(self, sequence: CachedSequence) -> None:
        for entry in self._held.pop(sequence.slot).entries:
            self._pool.release(entry)

    def _prompt_snapshots(self, sequence: CachedSequence) -> list[int]:
        """The positions at which a prompt's state is kept, the most useful first."""
        length, interval = sequence.length, PROMPT_SNAPSHOT_INTERVAL
        return [
            *resume_points(sequence.prompt_length),
            self._held[sequence.slot].fork,
            *range(interval, length, interval),
        ]

    def _unreserved(self, sequence: CachedSequence, end: int, is_draft: bool) -> list[int]:
        """Any token of a draft may be the last that stands, so each needs a state of its own."""
        positions = range(sequence.computed + 1, end + 1) if is_draft else (end,)
        return [at for at in positions if at not in self._held[sequence.slot].targets]

    def _allocate(self) -> Entry:
        return self._pool.allocate(self.layout.entry_pages)

    def _retire(self, held: _HeldStates, entry: Entry) -> None:
        if entry.key is None and not held.spare:
            held.spare = entry
        else:
            self._pool.release(entry)

    def _note_reply_snapshot(self, held: _HeldStates, entry: Entry) -> None:
        """A reply has a snapshot at every page boundary, but only its newest are likely hits."""
        held.reply_snapshots.append(entry)
        if len(held.reply_snapshots) > RESUME_POINTS:
            self._pool.mark_expendable(held.reply_snapshots.popleft())
