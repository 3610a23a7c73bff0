"""A model's replicas, as the front door sees them."""

import asyncio
import logging
import pickle
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from llm.errors import OverloadedError
from llm.events import Event
from llm.request import Request
from pool.cluster.census import Census
from pool.cluster.letters import End, Letter, Tray
from pool.cluster.mail import Inbox
from pool.cluster.prefixes import marks_of
from pool.cluster.replica import Call, Report
from pool.cluster.resumption import Resumption
from pool.cluster.router import Route
from pool.service import Stats
from pool.settings import ModelSettings

log = logging.getLogger(__name__)

# Few, since a request may be what kills its replicas.
TRIES = 3
_REPORT_SECONDS = 1
_REPORTS_A_SECOND = 100
_REPORT_DEADLINE_SECONDS = 5
# How long the last letter may trail its call's return.
_LAST_LETTER_SECONDS = 30
_LOST = End("unavailable", "The replica was lost.")


class RemoteModel:
    def __init__(
        self, name: str, handle: DeploymentHandle[Any], inbox: Inbox, settings: ModelSettings
    ) -> None:
        self.settings = settings
        self.source: object = None
        self.census = Census()
        self.open_requests = 0
        self._name = name
        self._handle = handle
        self._inbox = inbox
        self._watcher = asyncio.create_task(self._watch())

    def close(self) -> None:
        self._watcher.cancel()

    def stats(self) -> Stats:
        return replace(self.census.stats(), replicas_wanted=self.settings.replica_range[0])

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        slots, replicas = self.census.slots_each, max(1, len(self.census.reports))
        if self.open_requests >= replicas * (slots + self.settings.max_waiting):
            raise OverloadedError("The server is at capacity and its waiting line is full.")
        request = replace(request, fallback_seed=secrets.randbits(64))
        route, resumption = Route(marks_of(request), slots), Resumption()
        self.open_requests += 1
        try:
            for tries_left in reversed(range(TRIES)):
                resumption.start_try()
                async with aclosing(self._try(request, route)) as letters:
                    async for letter in letters:
                        if isinstance(letter, End):
                            end = letter
                        elif news := resumption.news(letter) if request.is_streamed else letter:
                            yield news
                if end.cause == "done":
                    return
                has_other = len(set(route.tried)) < replicas and end.cause == "overloaded"
                may_retry = tries_left and not self._inbox.is_closed
                if not (may_retry and (end.cause == "unavailable" or has_other)):
                    raise end.error()
        finally:
            self.open_requests -= 1

    async def _try(self, request: Request, route: Route) -> AsyncGenerator[Letter, None]:
        """The last letter is an `End`."""
        with self._inbox.address() as (number, tray):
            call = Call(pickle.dumps(request), self._inbox.door, number)
            calling = asyncio.create_task(self._call(call, route, tray))
            letter: Letter = []
            try:
                while not isinstance(letter, End):
                    yield (letter := await tray.take())
            finally:
                if letter != End():  # Otherwise the call is about to return.
                    calling.cancel()
                await asyncio.wait([calling])

    async def _call(self, call: Call, route: Route, tray: Tray) -> None:
        """Posts an end of its own if the replica cannot."""
        tried = len(route.tried)
        response: Any = self._handle.generate.remote(call, route)
        answer = asyncio.ensure_future(response)
        try:
            await asyncio.wait([answer], timeout=self.settings.max_wait_seconds or None)
            if not answer.done() and len(route.tried) == tried:
                tray.put(End("overloaded", "No replica took the request in time."))
            elif fault := await answer:
                log.warning("A replica cannot send to %s, port %d: %s", *call.door[:2], fault)
                tray.put(End("unavailable", "The replica cannot reach this server."))
            else:
                asyncio.get_running_loop().call_later(_LAST_LETTER_SECONDS, tray.put, _LOST)
        except (RayError, RayServeException) as error:
            is_fault = isinstance(error, RayTaskError)
            log.warning("A replica of %s failed a request: %s", self._name, type(error).__name__)
            tray.put(End("failed", "The replica failed.") if is_fault else _LOST)
        finally:
            if not answer.done() or answer.cancelled():
                answer.cancel()
                response.cancel()

    async def _watch(self) -> None:
        while True:
            before, answers = len(self.census.reports), []
            with suppress(RayServeException, TimeoutError):
                answers = await self._handle.broadcast("report").results_async(
                    timeout_s=_REPORT_DEADLINE_SECONDS, return_exceptions=True
                )
            self.census.take(answer for answer in answers if isinstance(answer, Report))
            if (now := len(self.census.reports)) != before:
                log.info("Replicas of %s: %d", self._name, now)
            await asyncio.sleep(max(_REPORT_SECONDS, now / _REPORTS_A_SECOND))
