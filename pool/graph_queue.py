"""Leases slots to requests, first come, first served. Lives on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


class GraphQueue(Generic[Context]):
    def __init__(
        self, size: PoolSize, max_waiting: int, build_context: Callable[[int], Context]
    ) -> None:
        self.size = size
        self.slots_built = 0
        self._max_waiting = max_waiting
        self._build_context = build_context
        self._line: dict[Ticket, None] = {}  # An ordered set.
        self._free_rows = list(reversed(range(size.slots)))
        self._slots: dict[int, Slot[Context]] = {}
        for row in range(size.slots if size.pooled else 0):
            self._build(row)

    @property
    def free(self) -> int:
        return len(self._free_rows)

    @property
    def waiting(self) -> int:
        return len(self._line)

    @contextmanager
    def enter(self) -> Iterator[Ticket]:
        """Takes a place in the line. Leaving the block gives up the place and every slot."""
        if self.waiting >= self._max_waiting + self.free:
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        ticket = Ticket()
        self._line[ticket] = None
        try:
            yield ticket
        finally:
            self._line.pop(ticket, None)
            self.release(ticket, *ticket.rows)

    async def lease(self, ticket: Ticket, count: int = 1) -> list[Slot[Context]]:
        """Waits for `count` slots, all at once, so that two requests cannot deadlock.

        Until this call a ticket keeps its place, but holds nobody up. A ticket that leases again
        goes to the back of the line.
        """
        ticket.wanted = count
        ticket.granted.clear()
        self._line[ticket] = None
        self._grant()
        await ticket.granted.wait()
        return [self._slots.get(row) or self._build(row) for row in ticket.newest_rows]

    def release(self, ticket: Ticket, *rows: int) -> None:
        for row in rows:
            ticket.rows.remove(row)
            if slot := self._slots.get(row):
                slot.clear()
                if slot.failed or not self.size.pooled:
                    del self._slots[row]
            self._free_rows.append(row)
        self._grant()

    def _build(self, row: int) -> Slot[Context]:
        slot = self._slots[row] = Slot(self._build_context(row))
        self.slots_built += 1
        return slot

    def _grant(self) -> None:
        # Nobody overtakes the first that is ready, or a request for many slots could starve.
        while ticket := next((ticket for ticket in self._line if ticket.wanted), None):
            if ticket.wanted > self.free:
                return
            del self._line[ticket]
            ticket.newest_rows = [self._free_rows.pop() for _ in range(ticket.wanted)]
            ticket.rows.update(ticket.newest_rows)
            ticket.granted.set()
