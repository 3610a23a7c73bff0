"""Leases slots to requests, first come, first served. Lives on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, filterfalse, islice
from typing import Generic

from llm.errors import OverloadedError
from pool.sizing import PoolSize
from pool.slot import Context, Slot


class Ticket:
    """One request's place in the line, and its hold on rows."""

    def __init__(self) -> None:
        self.wanted = 0
        self.rows: set[int] = set()
        self.newest_rows: list[int] = []
        self.granted = asyncio.Event()


class MovedError(Exception):
    """Another queue has taken this one's place, and the request should wait there."""


class GraphQueue(Generic[Context]):
    def __init__(
        self, size: PoolSize, max_waiting: int, build_context: Callable[[int], Context]
    ) -> None:
        self.slots_built = 0
        self._build_context = build_context
        self._line: dict[Ticket, None] = {}  # An ordered set.
        self._busy_rows: set[int] = set()
        self._slots: dict[int, Slot[Context]] = {}
        self._has_moved = False
        self.resize(size, max_waiting)

    def resize(self, size: PoolSize, max_waiting: int) -> None:
        """A busy slot beyond the new size goes when its request ends."""
        self.size, self._max_waiting = size, max_waiting
        kept = range(size.slots if size.pooled else 0)
        for row in self._slots.keys() - self._busy_rows - set(kept):
            del self._slots[row]
        for row in set(kept) - self._slots.keys() - self._busy_rows:
            self._build(row)
        self._grant()

    def move_line(self) -> None:
        """From now on a request that has had no slot here gets `MovedError` in place of one."""
        self._has_moved = True
        for ticket in self._line:
            if not ticket.newest_rows:
                ticket.wanted = 0
                ticket.granted.set()
        self._grant()

    @property
    def busy(self) -> int:
        return len(self._busy_rows)

    @property
    def free(self) -> int:
        return max(0, self.size.slots - self.busy)

    @property
    def waiting(self) -> int:
        return len(self._line)

    @contextmanager
    def enter(self, has_moved: bool = False) -> Iterator[Ticket]:
        """Takes a place in the line. Leaving the block gives up the place and every slot.

        A request that has moved here from another line is not refused a second time.
        """
        if not has_moved and self.waiting >= self._max_waiting + self.free:
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        ticket = Ticket()
        self._line[ticket] = None
        try:
            yield ticket
        finally:
            self._line.pop(ticket, None)
            self.release(ticket, *ticket.rows)

    async def lease(self, ticket: Ticket, slots: int = 1) -> list[Slot[Context]]:
        """Waits for that many slots, all at once, so that two requests cannot deadlock.

        Until this call a ticket keeps its place, but holds nobody up. A ticket that leases again
        goes to the back of the line.
        """
        if ticket.newest_rows or not self._has_moved:
            ticket.wanted = slots
            ticket.granted.clear()
            self._line[ticket] = None
            self._grant()
            await ticket.granted.wait()
        if not ticket.newest_rows:
            raise MovedError
        return [self._slots.get(row) or self._build(row) for row in ticket.newest_rows]

    def release(self, ticket: Ticket, *rows: int) -> None:
        for row in rows:
            ticket.rows.remove(row)
            if slot := self._slots.get(row):
                slot.clear()
                if slot.failed or not self.size.pooled or row >= self.size.slots:
                    del self._slots[row]
            self._busy_rows.remove(row)
        self._grant()

    def _build(self, row: int) -> Slot[Context]:
        slot = self._slots[row] = Slot(self._build_context(row))
        self.slots_built += 1
        return slot

    def _free_rows(self) -> Iterator[int]:
        return filterfalse(self._busy_rows.__contains__, count())

    def _grant(self) -> None:
        # Nobody overtakes the first that is ready, or a request for many slots could starve.
        while ticket := next((ticket for ticket in self._line if ticket.wanted), None):
            # One that came before the pool shrank may want more than its size. It runs alone.
            if ticket.wanted > self.free and self.busy:
                return
            del self._line[ticket]
            ticket.newest_rows = list(islice(self._free_rows(), ticket.wanted))
            self._busy_rows.update(ticket.newest_rows)
            ticket.rows.update(ticket.newest_rows)
            ticket.granted.set()
