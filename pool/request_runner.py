"""Runs one request: leases a slot for each of its choices, and collects their events."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial

from llm.engine.context import ExecutionContext
from llm.engine.loop import Engine
from llm.errors import OverloadedError
from llm.frontend.events import Event, Failed, Started, ends_choice
from llm.frontend.job import Job
from pool.graph_queue import GraphQueue, Ticket

# With this many events unread, a request starts no more of its prompts.
_MAX_UNREAD_EVENTS = 4096


class RequestRunner:
    """Runs a request's jobs. A slot is released when its job ends, however slow the client is."""

    def __init__(self, queue: GraphQueue[ExecutionContext], ticket: Ticket, engine: Engine) -> None:
        self._queue = queue
        self._ticket = ticket
        self._engine = engine
        self._running: set[ExecutionContext] = set()
        self._unread: list[Event] = []
        # An `asyncio.Event` would do the same, at twice the cost for each token.
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] = self._loop.create_future()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._unfinished = 0
        self._failed = False

    async def run(
        self, groups: list[list[Job]], deadline: float | None
    ) -> AsyncGenerator[list[Event], None]:
        """Yields batches of events. A group is one prompt's jobs, which lease slots together.

        `deadline` is for the first lease, on the event loop's clock.
        """
        self._unfinished = sum(map(len, groups))
        submitter = asyncio.create_task(self._submit_all(groups, deadline))
        try:
            while self._unread or (self._unfinished and not self._failed):
                await self._news
                self._news = self._loop.create_future()
                if submitter.done():
                    submitter.result()
                events, self._unread = self._unread, []
                self._has_room.set()
                yield events
        finally:
            submitter.cancel()
            for context in self._running:
                self._engine.withdraw(context)

    async def _submit_all(self, groups: list[list[Job]], deadline: float | None) -> None:
        try:
            for jobs in groups:
                await self._has_room.wait()
                async with asyncio.timeout_at(deadline if jobs is groups[0] else None):
                    slots = await self._queue.lease(self._ticket, len(jobs), len(jobs[0].prompt))
                for slot, job in zip(slots, jobs, strict=True):
                    observer = slot.observe(partial(self._receive, slot.context))
                    self._engine.submit(slot.context, job, observer)
                    self._running.add(slot.context)
                if jobs is groups[0]:
                    self._publish([Started(sum(len(group[0].prompt) for group in groups))])
        except Exception as error:
            self._wake_reader()
            if isinstance(error, TimeoutError):
                raise OverloadedError("The server is at capacity: no slot came in time.") from None
            raise

    def _receive(self, context: ExecutionContext, events: list[Event]) -> None:
        self._publish(events)
        if ends_choice(events):
            self._unfinished -= 1
            self._running.remove(context)
            self._queue.release(self._ticket, context.slot)

    def _publish(self, events: list[Event]) -> None:
        if not self._failed:
            self._failed = isinstance(events[-1], Failed)
            self._unread += events
            if len(self._unread) > _MAX_UNREAD_EVENTS:
                self._has_room.clear()
            self._wake_reader()

    def _wake_reader(self) -> None:
        if not self._news.done():
            self._news.set_result(None)
