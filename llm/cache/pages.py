"""Hands out the cache's pages, counts their users, and finds them again by their content."""

from collections import OrderedDict
from collections.abc import Hashable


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
        # The entries without users, by whether they are expendable. The oldest are evicted first.
        self._idle: dict[bool, OrderedDict[Entry, None]] = {
            True: OrderedDict(),
            False: OrderedDict(),
        }

    @property
    def available(self) -> int:
        return self.size - self.used

    def allocate(self, count: int) -> Entry:
        """Makes an entry of `count` pages, which must be available."""
        # Pages that were never used take no memory yet. Memory grows before the cache shrinks.
        if (fresh := min(count - len(self._empty), self.size - self._first_untouched)) > 0:
            self._empty += range(self._first_untouched, self._first_untouched + fresh)
            self._first_untouched += fresh
        while len(self._empty) < count:
            victim, _ = (self._idle[True] or self._idle[False]).popitem(last=False)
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
            del self._idle[entry.is_expendable][entry]
            self.used += len(entry.pages)
        entry.users += 1
        entry.is_expendable = False
        return entry

    def publish(self, entry: Entry, key: Hashable) -> None:
        """Offers a computed entry for reuse. It must never be written again."""
        twin = self._by_key.setdefault(key, entry)
        if twin is entry:
            entry.key, entry.is_expendable = key, False
        else:  # Computing it again shows that it is still wanted.
            self.release(self.retain(key))

    def mark_expendable(self, entry: Entry) -> None:
        if entry in self._idle[False]:
            del self._idle[False][entry]
            self._idle[True][entry] = None
        entry.is_expendable = True

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if entry.users:
            return
        self.used -= len(entry.pages)
        if entry.key is None:
            self._empty += entry.pages
        else:
            self._idle[entry.is_expendable][entry] = None
