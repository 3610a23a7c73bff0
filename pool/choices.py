"""One request's choices, on their way through the slots and the engine."""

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
_MOST_UNREAD = 4096


class Choices:
    """A slot goes back as its choice ends, so a client that reads slowly holds none for longer."""

    def __init__(self, queue: GraphQueue[ExecutionContext], ticket: Ticket, engine: Engine) -> None:
        self._queue = queue
        self._ticket = ticket
        self._engine = engine
        self._running: set[ExecutionContext] = set()
        self._inbox: list[Event] = []
        self._has_mail = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._unfinished = 0
        self._failed = False

    async def run(
        self, groups: list[list[Job]], deadline: float | None
    ) -> AsyncGenerator[list[Event], None]:
        """A group is the choices for one prompt. They lease their slots together.

        `deadline` is for the first lease, on the event loop's clock.
        """
        self._unfinished = sum(map(len, groups))
        feeder = asyncio.create_task(self._feed(groups, deadline))
        try:
            while self._inbox or (self._unfinished and not self._failed):
                await self._has_mail.wait()
                self._has_mail.clear()
                if feeder.done():
                    feeder.result()
                events, self._inbox = self._inbox, []
                self._has_room.set()
                yield events
        finally:
            feeder.cancel()
            for context in self._running:
                self._engine.withdraw(context)

    async def _feed(self, groups: list[list[Job]], deadline: float | None) -> None:
        try:
            for jobs in groups:
                await self._has_room.wait()
                async with asyncio.timeout_at(deadline if jobs is groups[0] else None):
                    slots = await self._queue.lease(self._ticket, len(jobs))
                for slot, job in zip(slots, jobs, strict=True):
                    inlet = slot.observe(partial(self._receive, slot.context))
                    self._engine.submit(slot.context, job, inlet)
                    self._running.add(slot.context)
                if jobs is groups[0]:
                    self._post([Started(sum(len(group[0].prompt) for group in groups))])
        except Exception as error:
            self._has_mail.set()
            if isinstance(error, TimeoutError):
                raise OverloadedError("The server is at capacity: no slot came in time.") from None
            raise

    def _receive(self, context: ExecutionContext, events: list[Event]) -> None:
        self._post(events)
        if ends_choice(events):
            self._unfinished -= 1
            self._running.remove(context)
            self._queue.release(self._ticket, context.slot)

    def _post(self, events: list[Event]) -> None:
        if not self._failed:
            self._failed = isinstance(events[-1], Failed)
            self._inbox += events
            if len(self._inbox) > _MOST_UNREAD:
                self._has_room.clear()
            self._has_mail.set()
