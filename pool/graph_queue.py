"""Leases slots to requests, in an order that is fair to their tenants. Lives on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, filterfalse, islice
from typing import Generic

from llm.errors import OverloadedError
from llm.fairness import FairOrder
from pool.release_rate import ReleaseRate
from pool.shares import has_room
from pool.sizing import PoolSize
from pool.slot import Context, Slot


class Ticket:
    """One request's place in the line, and its hold on rows."""

    def __init__(self, tenant: str, priority: int, arrival: int) -> None:
        self.tenant, self.priority, self.arrival = tenant, priority, arrival
        self.wanted = self.tokens_left = 0
        self.blocked_at: int | None = None  # The lease that it would have had, with enough slots.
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
        self._places: Counter[str] = Counter()  # In the line, by tenant.
        self._busy_rows: dict[int, int] = {}  # With the number of the lease.
        self._leases = 0
        self._held: Counter[str] = Counter()  # Busy rows, by tenant.
        self._arrivals = count()
        self._order = FairOrder()
        self._releases = ReleaseRate()
        self._slots: dict[int, Slot[Context]] = {}
        self._has_moved = False
        self.resize(size, max_waiting)

    def resize(self, size: PoolSize, max_waiting: int) -> None:
        """A busy slot beyond the new size goes when its request ends."""
        self.size, self._max_waiting = size, max_waiting
        kept = range(size.slots if size.pooled else 0)
        for row in self._slots.keys() - self._busy_rows.keys() - set(kept):
            del self._slots[row]
        for row in set(kept) - self._slots.keys() - self._busy_rows.keys():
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

    def take_line_back(self) -> None:
        """Undoes `move_line`, for the requests that come from now on."""
        self._has_moved = False

    @property
    def busy(self) -> int:
        return len(self._busy_rows)

    @property
    def free(self) -> int:
        return max(0, self.size.slots - self.busy)

    @property
    def waiting(self) -> int:
        return len(self._line)

    def foreseen_wait(self, tenant: str, priority: int = 0) -> float:
        """How many seconds a new request would wait, at the present rate."""
        if self.waiting < self.free or not self.busy:
            return 0
        # A tenant with no request here gets the next slot. Only a standstill tells when that is.
        if not (self._places[tenant] or self._held[tenant]):
            return self._releases.seconds_since_release
        own = 1 + sum(each.tenant == tenant and each.priority <= priority for each in self._line)
        others = sum(min(own, places) for name, places in self._places.items() if name != tenant)
        wait = self._releases.seconds_for(own + others - self.free, self.busy)
        return max(wait, self._releases.seconds_since_release)

    @contextmanager
    def enter(
        self, tenant: str = "", priority: int = 0, has_moved: bool = False
    ) -> Iterator[Ticket]:
        """Takes a place in the line. Leaving the block gives up the place and every slot.

        A request that has moved here from another line is not refused a second time.
        """
        if not (has_moved or has_room(self._places, tenant, self._max_waiting + self.free)):
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        self._join(ticket := Ticket(tenant, priority, next(self._arrivals)))
        try:
            yield ticket
        finally:
            self._leave(ticket)
            self.release(ticket, *ticket.rows)

    async def lease(
        self, ticket: Ticket, slots: int = 1, prompt_tokens: int = 0
    ) -> list[Slot[Context]]:
        """Waits for that many slots, all at once, so that two requests cannot deadlock.

        Until this call a ticket keeps its place, but holds nobody up. A ticket that leases again
        goes to the back of the line.
        """
        if ticket.newest_rows or not self._has_moved:
            ticket.wanted, ticket.tokens_left, ticket.blocked_at = slots, prompt_tokens, None
            if not (self.busy or self.waiting > 1):
                self._releases.restart()
            ticket.granted.clear()
            if ticket not in self._line:
                ticket.arrival = next(self._arrivals)
                self._join(ticket)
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
            del self._busy_rows[row]
            self._releases.note_release(self.size.slots)
        self._held -= Counter({ticket.tenant: len(rows)})
        self._grant()

    def _join(self, ticket: Ticket) -> None:
        self._line[ticket] = None
        self._places[ticket.tenant] += 1

    def _leave(self, ticket: Ticket) -> None:
        if ticket in self._line:
            del self._line[ticket]
            self._places -= Counter([ticket.tenant])

    def _build(self, row: int) -> Slot[Context]:
        slot = self._slots[row] = Slot(self._build_context(row))
        self.slots_built += 1
        return slot

    def _free_rows(self) -> Iterator[int]:
        return filterfalse(self._busy_rows.__contains__, count())

    def _grant(self) -> None:
        ready = [ticket for ticket in self._line if ticket.wanted] if self.free else []
        while ready and self.free:
            choice = self._order.choose(ready, self._held)
            ready.remove(ticket := choice.claim)
            # One that came before the pool shrank may want more than its size. It runs alone.
            if ticket.wanted <= self.free or not self.busy:
                self._order.charge(choice, ticket.wanted)
                self._hand_over(ticket)
            else:
                ready = self._passing(ready, ticket)

    def _passing(self, ready: list[Ticket], blocked: Ticket) -> list[Ticket]:
        """Who may use the free slots while a request for more slots waits.

        They may only while the leases from before would keep it waiting anyway, so it never
        starves.
        """
        if blocked.blocked_at is None:
            blocked.blocked_at = self._leases
        earlier = sum(lease < blocked.blocked_at for lease in self._busy_rows.values())
        if not earlier or earlier + blocked.wanted <= self.size.slots:
            return []
        most = self._held[blocked.tenant] + blocked.wanted
        return [t for t in ready if t.wanted <= self.free and self._held[t.tenant] < most]

    def _hand_over(self, ticket: Ticket) -> None:
        self._leave(ticket)
        ticket.newest_rows = list(islice(self._free_rows(), ticket.wanted))
        self._busy_rows |= dict.fromkeys(ticket.newest_rows, self._leases)
        self._leases += 1
        self._held[ticket.tenant] += ticket.wanted
        ticket.rows.update(ticket.newest_rows)
        ticket.granted.set()
