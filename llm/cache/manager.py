"""The scheduler's one view of the cache, whatever kinds of state the model has."""

from llm.cache.disk import DiskCache, Storage
from llm.cache.group import CachedSequence, StateGroup, longest_hit
from llm.cache.layout import CacheLayout
from llm.cache.paged import PagedGroup
from llm.cache.pages import PagePool
from llm.cache.recurrent import RecurrentGroup
from llm.cache.window import WindowGroup
from llm.step import PAGE_TOKENS, Chunk, SlotTable, StepPlan

# A draft needs a recurrent state for each token. It may evict cached prefixes for them, but only
# from this share of the pool, since a lost prefix costs more than a draft saves.
_DRAFT_SHARE = 1 / 8


class CacheManager:
    """A sequence is attached, reserves and commits for each of its steps, and is released."""

    def __init__(self, layout: CacheLayout, pages: int, slots: SlotTable) -> None:
        self.pool = PagePool(pages)
        self.disk: DiskCache | None = None
        self._page_bytes = layout.page_bytes
        self._groups: list[StateGroup] = []
        self._recurrent: RecurrentGroup | None = None
        for group in layout.groups:
            if group.is_recurrent:
                self._recurrent = RecurrentGroup(group, self.pool)
                self._groups.append(self._recurrent)
            else:
                kind = WindowGroup if group.window else PagedGroup
                self._groups.append(kind(group, self.pool, slots))
        # A window or a recurrent state moves with each token. The rest change only by full pages.
        self._moving_groups = [group for group in self._groups if not group.layout.is_paged]

    def add_disk(self, storage: Storage) -> None:
        """Turns the prompt cache on, before the engine starts."""
        self.disk = DiskCache(storage, self.pool, self._groups)

    def held_bytes(self) -> dict[str, int]:
        """What running sequences hold, by group. Any thread may ask."""
        return {
            group.layout.name: group.held_entries * group.layout.entry_pages * self._page_bytes
            for group in self._groups
        }

    def longest_hit(self, sequence: CachedSequence) -> tuple[int, int]:
        """The position at which every group can resume, and that at which the text forks."""
        hit, fork = longest_hit(self._groups, sequence, self.pool.find)
        return hit * PAGE_TOKENS, fork * PAGE_TOKENS

    def attach(self, sequence: CachedSequence, hit: int = 0, fork: int = 0) -> None:
        """Starts a sequence at a position that `longest_hit` has found."""
        sequence.computed = hit
        for group in self._groups:
            group.attach(sequence, fork)
        if self.disk:
            self.disk.note_attach(sequence, fork)

    def reserve(self, sequence: CachedSequence, end: int, is_draft: bool = False) -> bool:
        """Makes room to compute the sequence up to `end`, unless there are too few pages."""
        last_page = (sequence.computed - 1) // PAGE_TOKENS
        if (end - 1) // PAGE_TOKENS == last_page and not self._recurrent:
            return True  # It holds that page already.
        missing = 0
        for group in self._groups:
            missing += group.missing_entries(sequence, end, is_draft) * group.layout.entry_pages
        if missing > (self._room_for_draft() if is_draft else self.pool.available):
            return False
        if missing or self._recurrent:
            for group in self._groups:
                group.reserve(sequence, end, is_draft)
        if self._recurrent and not is_draft and end - sequence.computed > 1:
            self._recurrent.reserve_snapshots(sequence, end)
        return True

    def plan(self, chunks: list[Chunk]) -> StepPlan:
        """Completes a step whose chunks have their room reserved."""
        recurrent = self._recurrent
        return StepPlan(
            chunks, [recurrent.chunk_states(c.slot) for c in chunks] if recurrent else []
        )

    def commit(self, sequence: CachedSequence, tokens: int) -> None:
        """Records that the next tokens were computed and stand, and offers them for reuse."""
        start = sequence.computed
        sequence.computed += tokens
        fills_page = start // PAGE_TOKENS < sequence.computed // PAGE_TOKENS
        for group in self._groups if fills_page else self._moving_groups:
            group.commit(sequence, start)
        if self.disk:
            self.disk.note_commit(sequence, start)

    def discard_uncommitted(self, sequence: CachedSequence) -> None:
        """Gives back what was reserved for a rejected draft, or for an interrupted step."""
        if self._recurrent:
            self._recurrent.discard_targets(sequence)

    def release(self, sequence: CachedSequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.computed = 0

    def _room_for_draft(self) -> float:
        pool = self.pool
        if not self._recurrent:
            return pool.available
        return min(pool.available, max(pool.unneeded, _DRAFT_SHARE * pool.size))
