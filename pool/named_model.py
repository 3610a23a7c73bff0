"""Whichever model bears one name now, and the line that stands in for it during a swap."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import NoReturn

from msgspec.structs import replace

from llm.errors import OverloadedError, UnavailableError
from llm.frontend.events import Event
from llm.frontend.request import Request
from pool.graph_queue import GraphQueue, MovedError
from pool.local_model import LocalModel
from pool.service import Stats
from pool.settings import ModelSettings
from pool.sizing import PoolSize
from pool.source import Source


class Standby:
    """A line without slots, under the model's own limits. It holds nothing on the card."""

    def __init__(self, settings: ModelSettings, stats: Callable[[], Stats]) -> None:
        """`stats` is the model's, for as long as it is there."""
        self._limit = settings.max_wait_seconds
        self._stats = stats
        self._refusal: str | None = None
        no_slots = PoolSize(slots=0, pooled=False, reason="a swap")
        self._queue: GraphQueue[None] = GraphQueue(no_slots, settings.max_waiting, lambda _: None)

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    async def wait(self, request: Request, waiting_since: float | None) -> NoReturn:
        """Raises `MovedError` once a model serves again, or else the request's refusal."""
        since, has_moved = waiting_since or time.monotonic(), waiting_since is not None
        try:
            if not self._refusal:
                with self._queue.enter(request.tenant, request.priority, has_moved) as ticket:
                    async with asyncio.timeout_at(since + self._limit if self._limit else None):
                        await self._queue.lease(ticket)
        except TimeoutError:
            raise OverloadedError("The model is reloading, and no slot came in time.") from None
        except MovedError:
            if not self._refusal:
                raise
        raise UnavailableError(self._refusal)

    def release(self) -> None:
        """Sends the line on to whichever model bears the name now."""
        self._queue.move_line()

    def refuse(self, reason: str) -> None:
        """Both those who wait and those who come later."""
        self._refusal = reason
        self.release()

    def let_go_of_the_model(self) -> None:
        last = self._stats()
        self._stats = lambda: last

    def stats(self) -> Stats:
        stats = self._stats()
        return replace(stats, slots_free=0, waiting_for_slot=stats.waiting_for_slot + self.waiting)


class NamedModel:
    """A request that waits follows the name to its next bearer."""

    def __init__(self, local: LocalModel, source: Source) -> None:
        self.bearer: LocalModel | Standby = local
        self.source = source

    @property
    def local(self) -> LocalModel:
        """Except during a swap."""
        assert isinstance(self.bearer, LocalModel)
        return self.bearer

    def keeps_base_for(self, source: Source | None) -> bool:
        """Whether it can go on serving, at most with other adapters."""
        if source and self.local.swaps_adapters:
            return source.base == self.source.base
        return source == self.source

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        arrived, waiting_since = time.monotonic(), None
        while True:
            with suppress(MovedError):
                if isinstance(self.bearer, Standby):
                    await self.bearer.wait(request, waiting_since)
                async with aclosing(self.local.generate(request, waiting_since)) as batches:
                    async for events in batches:
                        yield events
                return
            waiting_since = arrived

    def stats(self) -> Stats:
        return self.bearer.stats()

    def pass_to(self, bearer: LocalModel | Standby) -> None:
        """The requests that wait move over."""
        if isinstance(self.bearer, Standby):
            self.bearer.release()
        else:
            self.bearer.queue.move_line()
        self.bearer = bearer
