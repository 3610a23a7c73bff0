"""What the cache manager asks of each state group, and what a group asks of a sequence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from llm.cache.layout import GroupLayout
from llm.cache.pages import PagePool
from llm.step import PAGE_TOKENS

# A chat template may render a turn's last few tokens differently once it is history. So the next
# turn must be able to resume at either of the last two page boundaries of a prompt or a reply.
RESUME_POINTS = 2

Key = tuple[str, bytes]  # A group's name, and the digest of the text up to the end of a page.
Find = Callable[[Key], object]  # True if the entry is cached.


class CachedSequence(Protocol):
    slot: int
    prompt_length: int
    length: int
    computed: int

    @property
    def reusable_pages(self) -> int: ...

    def digest(self, index: int) -> bytes: ...


def resume_points(length: int) -> range:
    """The positions at which a text that shares about `length` tokens would resume."""
    last = (length - 1) // PAGE_TOKENS * PAGE_TOKENS
    return range(max(0, last - (RESUME_POINTS - 1) * PAGE_TOKENS), last + 1, PAGE_TOKENS)


class StateGroup(ABC):
    """Holds each running sequence's entries for the layers of one group."""

    def __init__(self, layout: GroupLayout, pool: PagePool) -> None:
        self.layout = layout
        self._pool = pool
        self._name = layout.name

    @property
    @abstractmethod
    def held_entries(self) -> int:
        """How many entries running sequences hold. A shared one counts for each of them."""

    @abstractmethod
    def longest_hit(self, sequence: CachedSequence, limit: int, find: Find) -> int:
        """After how many pages of the sequence, at most `limit`, the cache lets it resume."""

    @abstractmethod
    def first_entry(self, pages: int) -> int:
        """Resuming after this many pages takes the entries from this index up to there."""

    @abstractmethod
    def attach(self, sequence: CachedSequence, fork: int) -> None:
        """Starts holding what it takes to resume at `sequence.computed`.

        `fork` is the position where the sequence leaves the prefix that others have computed.
        """

    @abstractmethod
    def missing_entries(self, sequence: CachedSequence, end: int, is_draft: bool) -> int:
        """How many more entries it takes to compute the sequence up to `end`."""

    @abstractmethod
    def reserve(self, sequence: CachedSequence, end: int, is_draft: bool) -> None:
        """Takes the missing entries, which must be available."""

    @abstractmethod
    def commit(self, sequence: CachedSequence, start: int) -> None:
        """Records that the tokens from `start` to `sequence.computed` stand."""

    @abstractmethod
    def release(self, sequence: CachedSequence) -> None: ...

    def key(self, digest: bytes) -> Key:
        """Names this group's state at the end of the page with this digest."""
        return self._name, digest

    def _key(self, sequence: CachedSequence, index: int) -> Key:
        return self._name, sequence.digest(index)


def longest_hit(groups: list[StateGroup], sequence: CachedSequence, find: Find) -> tuple[int, int]:
    """After how many pages every group can resume, and after how many the text forks."""
    hits = [group.longest_hit(sequence, sequence.reusable_pages, find) for group in groups]
    # Only full attention keeps every page, and so shows how long the shared prefix is.
    fork = next((hit for g, hit in zip(groups, hits, strict=True) if g.layout.is_paged), 0)
    # A window or a recurrent state that serves a longer prefix need not serve a shorter one.
    while (hit := min(hits)) < max(hits):
        hits = [group.longest_hit(sequence, hit, find) for group in groups]
    return hit, max(hit, fork)
