"""Leases slots to requests, first come, first served. Lives on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic

from llm.errors import OverloadedError
from pool.sizing import PoolSize
from pool.slot import Context, Slot


class Ticket:
    """One request's place in the line, and then its hold on a row."""

    def __init__(self) -> None:
        self.ready = False
        self.row: int | None = None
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
        """Takes a place in the line. Leaving the block gives up the place or the slot."""
        if self.waiting >= self._max_waiting + self.free:
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        ticket = Ticket()
        self._line[ticket] = None
        try:
            yield ticket
        finally:
            if ticket.row is None:
                del self._line[ticket]
            else:
                self._release(ticket.row)

    async def lease(self, ticket: Ticket) -> Slot[Context]:
        """Waits for a slot. Until this call a ticket keeps its place, but holds nobody up."""
        ticket.ready = True
        self._grant()
        await ticket.granted.wait()
        assert ticket.row is not None
        return self._slots.get(ticket.row) or self._build(ticket.row)

    def _build(self, row: int) -> Slot[Context]:
        slot = self._slots[row] = Slot(self._build_context(row))
        self.slots_built += 1
        return slot

    def _release(self, row: int) -> None:
        if slot := self._slots.get(row):
            slot.clear()
            if slot.failed or not self.size.pooled:
                del self._slots[row]
        self._free_rows.append(row)
        self._grant()

    def _grant(self) -> None:
        while self._free_rows and (ticket := next((t for t in self._line if t.ready), None)):
            del self._line[ticket]
            ticket.row = self._free_rows.pop()
            ticket.granted.set()
