"""Keys and values that are kept only while a window can still see them."""

from llm.cache.group import RESUME_POINTS, CachedSequence, Find, resume_points
from llm.cache.paged import PagedGroup
from llm.step import PAGE_TOKENS


class WindowGroup(PagedGroup):
    """Pages behind the window are released, but stay findable until others need them."""

    def longest_hit(self, sequence: CachedSequence, limit: int, find: Find) -> int:
        hit = limit
        for index in reversed(range(limit)):
            if index < self.first_entry(hit):
                break
            if not find(self._key(sequence, index)):
                hit = index
        return hit

    def commit(self, sequence: CachedSequence, start: int) -> None:
        super().commit(sequence, start)
        held = self._held[sequence.slot]
        first_held = held.end - len(held.entries)
        for index in range(first_held, self._first_needed(sequence.computed)):
            entry = held.entries.popleft()
            if not self._is_needed_to_resume(sequence, index):
                held.just_released.append(entry)
            self._pool.release(entry)
        while len(held.just_released) > RESUME_POINTS:
            self._pool.mark_expendable(held.just_released.popleft())

    def _is_needed_to_resume(self, sequence: CachedSequence, index: int) -> bool:
        """Whether a later request is likely to resume where it would read this entry."""
        points = [*resume_points(sequence.prompt_length), self._held[sequence.slot].fork]
        return any(self._first_needed(at) <= index < at // PAGE_TOKENS for at in points)

    def _first_needed(self, position: int) -> int:
        assert self.layout.window
        return max(0, int(self.layout.window.first_visible(position))) // PAGE_TOKENS

    def _reserved_tokens(self, sequence: CachedSequence, end: int) -> int:
        """A prompt takes one chunk's pages at a time, and reuses those that it releases."""
        return end
