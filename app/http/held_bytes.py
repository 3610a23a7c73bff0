"""Bounds the memory that all open requests hold together, in bodies and in fetched images."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llm.errors import OverloadedError

# All open requests together may hold this many of the largest bodies.
BODIES_AT_ONCE = 16
# So that large requests cannot lock ordinary ones out.
ALWAYS_ADMITTED_BYTES = 64 << 10


class HeldBytes:
    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self._held: Counter[str] = Counter()  # By key.

    @contextmanager
    def holding(self, scope: str) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts more bytes as held, until the block ends."""
        size = 0

        def hold(nbytes: int) -> None:
            nonlocal size
            size += nbytes
            self._held[scope] += nbytes
            if size > ALWAYS_ADMITTED_BYTES:
                self._refuse_beyond_share(scope)

        try:
            yield hold
        finally:
            self._held -= Counter({scope: size})

    def _refuse_beyond_share(self, scope: str) -> None:
        """A key within its equal share goes on, even if others took all before it came."""
        budget = BODIES_AT_ONCE * self.max_body_bytes
        if self._held.total() > budget:
            keys = sum(held > ALWAYS_ADMITTED_BYTES for held in self._held.values())
            if self._held[scope] > max(budget // keys, self.max_body_bytes):
                raise OverloadedError("The server holds too many large requests.")
