"""Runs slow work on threads, which tenants share and on which small work passes large work."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# With few threads the kernels keep their cores, and the event loop its share of the GIL.
THREADS_A_LANE = 2
# A tenant that has no thread gets one beyond those, up to this many in all.
_MOST_THREADS_A_LANE = 8
# Work on more input than this is large.
LARGE_BYTES = 64 << 10


class FairThreads:
    """Lives on the event loop."""

    def __init__(self, name: str) -> None:
        self._small, self._large = _Lane(name), _Lane(f"large {name}")

    async def run(self, tenant: str, nbytes: int, work: Callable[[], Result]) -> Result:
        """Cancelling drops work that has not begun. Work that has keeps its thread to its end."""
        return await (self._large if nbytes > LARGE_BYTES else self._small).run(tenant, work)


class _Lane:
    """Work waits here, not in the executor, whose backlog would starve the loop of the GIL."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_MOST_THREADS_A_LANE, name)
        self._running: Counter[str] = Counter()
        # The tenant that was served longest ago comes first.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def run(self, tenant: str, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        self._waiting.setdefault(tenant, deque()).append(turn := loop.create_future())
        self._grant()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._release(tenant)
            raise
        running = loop.run_in_executor(self._threads, work)
        running.add_done_callback(lambda done: self._end(tenant, done))
        return await asyncio.shield(running)

    def _end(self, tenant: str, done: asyncio.Future[Result]) -> None:
        done.exception()  # Or asyncio would log the failure of work that nobody waits for.
        self._release(tenant)

    def _release(self, tenant: str) -> None:
        self._running -= Counter([tenant])
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._running.__getitem__)
            limit = THREADS_A_LANE if self._running[tenant] else _MOST_THREADS_A_LANE
            if self._running.total() >= limit:
                return
            turns = self._waiting.pop(tenant)
            turn = turns.popleft()
            if turns:
                self._waiting[tenant] = turns
            if not turn.cancelled():
                self._running[tenant] += 1
                turn.set_result(None)
