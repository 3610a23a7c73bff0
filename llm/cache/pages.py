"""Hands out KV blocks, counts their users, and finds them again by their content's digest."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        # Free blocks, in the order of handing out: memory grows before the cache shrinks.
        self._empty: list[int] = []
        self._first_untouched = 0
        self._idle_cached: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def take(self, shared: list[int], fresh: int) -> list[int] | None:
        """The `shared` blocks and `fresh` new ones, or None if there are not enough."""
        revived = sum(block not in self._users for block in shared)
        if revived + fresh > self.size - self.used:
            return None
        for block in shared:
            self._idle_cached.pop(block, None)
        blocks = shared + [self._next_free() for _ in range(fresh)]
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full, computed block for reuse."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def release(self, blocks: list[int]) -> None:
        # Tail first, so that a prefix is evicted after everything that depends on it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._digests:
                self._idle_cached[block] = None
            else:
                self._empty.append(block)

    def _next_free(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._first_untouched < self.size:
            self._first_untouched += 1
            return self._first_untouched - 1
        block, _ = self._idle_cached.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
