"""Hands out the cache's pages, counts their users, and finds them again by their content."""

from collections import OrderedDict
from collections.abc import Hashable

# Expendable entries may make the cache's resident memory grow until they hold this share of it.
EXPENDABLE_SHARE = 1 / 8


class Entry:
    """The pages that hold one group's state for 32 tokens, or one recurrent state."""

    __slots__ = ("is_expendable", "key", "pages", "users")

    def __init__(self, pages: list[int]) -> None:
        self.pages = pages
        self.users = 1
        self.key: Hashable | None = None  # Set once other sequences may reuse it.
        self.is_expendable = False  # A hit on it is unlikely, so it is evicted before the others.


class PagePool:
    """A published entry stays findable after its last user leaves, until its pages are needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0  # By entries that have users.
        self._empty: list[int] = []
        self._first_untouched = 0
        self._by_key: dict[Hashable, Entry] = {}
        # The entries without users, the oldest first.
        self._idle: OrderedDict[Entry, None] = OrderedDict()
        self._expendable: OrderedDict[Entry, None] = OrderedDict()
        self._expendable_pages = 0

    @property
    def available(self) -> int:
        return self.size - self.used

    @property
    def touched(self) -> int:
        """How many pages have ever been used. `size` may be changed, but not to less than this."""
        return self._first_untouched

    @property
    def unneeded(self) -> int:
        """How many pages can be had without evicting an entry that is likely to be hit."""
        return len(self._empty) + self.size - self._first_untouched + self._expendable_pages

    def allocate(self, count: int) -> Entry:
        """Makes an entry of `count` pages, which must be available."""
        while (missing := count - len(self._empty)) > 0:
            # Pages that were never used take no memory yet. Memory grows before the cache shrinks.
            fresh = min(missing, self.size - self._first_untouched)
            if fresh and self._expendable_pages <= EXPENDABLE_SHARE * self.size:
                self._empty += range(self._first_untouched, self._first_untouched + fresh)
                self._first_untouched += fresh
            else:
                victim = next(iter(self._expendable or self._idle))
                self._leave_idle(victim)
                del self._by_key[victim.key]
                self._empty += victim.pages
        entry = Entry(self._empty[-count:])
        del self._empty[-count:]
        self.used += count
        return entry

    def find(self, key: Hashable) -> Entry | None:
        return self._by_key.get(key)

    def retain(self, key: Hashable) -> Entry:
        """Adds a user to the published entry with this key."""
        entry = self._by_key[key]
        if not entry.users:
            self._leave_idle(entry)
            self.used += len(entry.pages)
        entry.users += 1
        entry.is_expendable = False
        return entry

    def publish(self, entry: Entry, key: Hashable) -> Entry:
        """Offers a computed entry for reuse, and returns the one to hold and never write again.

        If the same content is cached already, that entry takes this one's place. Holding a copy
        would leave the findable one to be evicted.
        """
        if key in self._by_key:
            self.release(entry)
            return self.retain(key)
        self._by_key[key], entry.key = entry, key
        return entry

    def mark_expendable(self, entry: Entry) -> None:
        entry.is_expendable = True
        if entry in self._idle:
            del self._idle[entry]
            self._become_idle(entry)

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if entry.users:
            return
        self.used -= len(entry.pages)
        if entry.key is None:
            self._empty += entry.pages
        else:
            self._become_idle(entry)

    def _become_idle(self, entry: Entry) -> None:
        if entry.is_expendable:
            self._expendable[entry] = None
            self._expendable_pages += len(entry.pages)
        else:
            self._idle[entry] = None

    def _leave_idle(self, entry: Entry) -> None:
        if entry.is_expendable:
            del self._expendable[entry]
            self._expendable_pages -= len(entry.pages)
        else:
            del self._idle[entry]
