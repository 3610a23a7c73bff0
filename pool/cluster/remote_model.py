"""A model's replicas, as the frontend sees them."""

import asyncio
import logging
import math
import pickle
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from llm.errors import OverloadedError, RequestError
from llm.frontend.events import Event
from llm.frontend.request import Request
from pool.cluster.event_channel import SILENCE_SECONDS, EventReceiver
from pool.cluster.frames import LOST, NOT_ACCEPTED, End, Frame, RequestQueue
from pool.cluster.prefixes import marks_of
from pool.cluster.ray_internals import call_every_replica
from pool.cluster.replica import Call, Report
from pool.cluster.resumption import Resumption
from pool.cluster.router import Route
from pool.cluster.stats_aggregator import StatsAggregator
from pool.service import Stats
from pool.settings import ModelSettings
from pool.shares import has_room

log = logging.getLogger(__name__)

# There are few tries, since the request itself may be what kills its replicas.
TRIES = 3
_REPORT_SECONDS = 1
_REPORTS_A_SECOND = 100
_REPORT_DEADLINE_SECONDS = 5


class RemoteModel:
    def __init__(
        self,
        name: str,
        handle: DeploymentHandle[Any],
        receiver: EventReceiver,
        settings: ModelSettings,
        trouble: Callable[[], str],
    ) -> None:
        self.settings = settings
        self.source: object = None
        self.aggregator = StatsAggregator()
        self._open: Counter[str] = Counter()  # Requests, by tenant.
        self._name = name
        self._handle = handle
        self._receiver = receiver
        self._calls: set[asyncio.Task[None]] = set()
        self._watcher = asyncio.create_task(self._watch(trouble))

    @property
    def open_requests(self) -> int:
        return self._open.total()

    def close(self) -> None:
        self._watcher.cancel()

    def stats(self) -> Stats:
        return replace(self.aggregator.stats(), min_replicas=self.settings.replica_range[0])

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        slots, replicas = self.aggregator.slots_per_replica, max(1, len(self.aggregator.reports))
        if not has_room(self._open, request.tenant, replicas * (slots + self.settings.max_waiting)):
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        try:
            packed = pickle.dumps(replace(request, fallback_seed=secrets.randbits(64)))
            route, resumption = Route(marks_of(request), self.aggregator), Resumption()
        except RecursionError:
            raise RequestError("The body's JSON is nested too deeply.") from None
        tries_left, deadline = TRIES, self._deadline()
        self._open[request.tenant] += 1
        try:
            while True:
                resumption.start_try()
                async with aclosing(self._try(packed, route, deadline)) as frames:
                    async for frame in frames:
                        if isinstance(frame, End):
                            end = frame
                        elif news := resumption.news(frame) if request.is_streamed else frame:
                            yield news
                if end.cause == "done":
                    return
                if end != NOT_ACCEPTED:
                    tries_left -= 1
                if end.cause == "unavailable":
                    deadline = self._deadline()
                elif end.cause != "overloaded" or (end != NOT_ACCEPTED and replicas == 1):
                    raise end.error()
                if not tries_left or time.monotonic() >= deadline or self._receiver.is_closed:
                    raise end.error()
        finally:
            self._open -= Counter([request.tenant])

    def _deadline(self) -> float:
        return time.monotonic() + (self.settings.max_wait_seconds or math.inf)

    async def _try(
        self, request: bytes, route: Route, deadline: float
    ) -> AsyncGenerator[Frame, None]:
        """Sends the request to one replica and yields its frames, of which the last is an `End`."""
        with self._receiver.open_queue() as (request_id, queue):
            call = Call(request=request, frontend=self._receiver.frontend, request_id=request_id)
            self._calls.add(calling := asyncio.create_task(self._call(call, route, queue)))
            calling.add_done_callback(self._calls.discard)
            wait_seconds = min(SILENCE_SECONDS, deadline - time.monotonic())
            timer = asyncio.get_running_loop().call_later(wait_seconds, queue.end_unless_accepted)
            frame: Frame = []
            try:
                while not isinstance(frame, End):
                    yield (frame := await queue.take())
            finally:
                timer.cancel()
                if frame != End():  # Otherwise the call is about to return.
                    calling.cancel()

    async def _call(self, call: Call, route: Route, queue: RequestQueue) -> None:
        """Makes the Serve call, and ends the queue if the replica cannot."""
        response: Any = self._handle.generate.remote(call, route)
        try:
            if fault := await response:
                host, port = call.frontend.host, call.frontend.port
                log.warning("A replica cannot send to %s, port %d: %s", host, port, fault)
                queue.put(End("unavailable", "The replica cannot reach this server."))
        except asyncio.CancelledError:
            response.cancel()
            queue.put(LOST)
        except Exception as error:
            is_fault = isinstance(error, RayTaskError)
            log.warning("A replica of %s failed a request: %s", self._name, type(error).__name__)
            queue.put(End("failed", "The replica failed.") if is_fault else LOST)

    async def _watch(self, trouble: Callable[[], str]) -> None:
        logged = ""
        while True:
            before = len(self.aggregator.reports)
            self.aggregator.update(await self._reports())
            if (now := len(self.aggregator.reports)) != before:
                log.info("Replicas of %s: %d", self._name, now)
            cause = ""
            if self.source and now < self.settings.replica_range[0]:
                with suppress(RayError, RayServeException):
                    cause = await asyncio.to_thread(trouble)
            if cause and cause != logged:
                log.warning("Replicas of %s are missing: %s", self._name, cause)
            logged = cause
            await asyncio.sleep(max(_REPORT_SECONDS, now / _REPORTS_A_SECOND))

    async def _reports(self) -> list[Report]:
        try:
            sending = call_every_replica(self._handle, "report")
            calls = await asyncio.wait_for(sending, _REPORT_DEADLINE_SECONDS)
        except (RayError, RayServeException, TimeoutError):
            return []
        waits = (asyncio.wait_for(call, _REPORT_DEADLINE_SECONDS) for call in calls)
        answers = await asyncio.gather(*waits, return_exceptions=True)
        return [answer for answer in answers if isinstance(answer, Report)]
