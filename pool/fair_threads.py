"""Runs slow work on threads, which tenants share and on which small work passes large work."""

import asyncio
import math
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llm.frontend.abandonment import run_until

Result = TypeVar("Result")

# With few threads the kernels keep their cores, and the event loop its share of the GIL.
THREADS_A_LANE = 2
# Each lane takes work on up to this much input: chats, agents' conversations, and the rest.
LANE_BYTES = (64 << 10, 1 << 20, math.inf)


class FairThreads:
    """Has a lane of threads for each size of work. Lives on the event loop.

    A tenant that has no thread in a lane gets one beyond the usual few, up to `most_a_lane`.
    """

    def __init__(self, name: str, most_a_lane: int = 8) -> None:
        self._lanes = [_Lane(name, most_a_lane) for _ in LANE_BYTES]

    async def run(self, tenant: str, nbytes: float, work: Callable[[], Result]) -> Result:
        """Cancelling drops work that has not begun. Other work ends at `stop_if_abandoned`."""
        return await self._lanes[bisect_left(LANE_BYTES, nbytes)].run(tenant, work)


class _Lane:
    """Gives a free thread to the tenant that has the fewest.

    Work waits here, not in the executor, whose backlog would starve the loop of the GIL.
    """

    def __init__(self, name: str, most_threads: int) -> None:
        self._most_threads = most_threads
        self._threads = ThreadPoolExecutor(most_threads, name)
        self._running: Counter[str] = Counter()
        # The tenant that was served longest ago comes first.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def run(self, tenant: str, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        self._waiting.setdefault(tenant, deque()).append(waiter := loop.create_future())
        self._grant()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release(tenant)
            raise
        abandoned = threading.Event()
        running = loop.run_in_executor(self._threads, run_until, abandoned, work)
        running.add_done_callback(lambda done: self._end(tenant, done))
        try:
            return await asyncio.shield(running)
        finally:
            abandoned.set()

    def _end(self, tenant: str, done: asyncio.Future[Result]) -> None:
        done.exception()  # Or asyncio would log the failure of work that nobody waits for.
        self._release(tenant)

    def _release(self, tenant: str) -> None:
        self._running -= Counter([tenant])
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._running.__getitem__)
            limit = THREADS_A_LANE if self._running[tenant] else self._most_threads
            if self._running.total() >= limit:
                return
            waiters = self._waiting.pop(tenant)
            waiter = waiters.popleft()
            if waiters:
                self._waiting[tenant] = waiters
            if not waiter.cancelled():
                self._running[tenant] += 1
                waiter.set_result(None)
