"""One replica: one pool and one engine, in a process that Ray Serve places and restarts."""

import asyncio
import logging
import os
import pickle
import sys
from contextlib import aclosing
from typing import NamedTuple

from ray import serve

from llm.backends.hpu.mode import choose_gaudi_mode
from llm.errors import GenerationError, LoadError, OverloadedError, RequestError, UnavailableError
from llm.hardware import collect_garbage_less_often
from llm.progress import turn_bars_off
from pool.cluster.event_channel import EventSender, Frontend
from pool.cluster.frames import End
from pool.cluster.registry import until_released
from pool.process import prepare_process
from pool.service import ModelService, Stats
from pool.settings import ModelSettings


class Call(NamedTuple):
    request: bytes  # Pickled.
    frontend: Frontend
    request_id: int  # Names the request's queue in the frontend.


class Report(NamedTuple):
    replica: str
    version: str
    stats: Stats


class Replica:
    """Serves one model's requests and stats. Serve awaits the constructor."""

    async def __init__(self, settings: ModelSettings, version: str) -> None:  # type: ignore[misc]
        self._version = version
        self._senders: dict[Frontend, EventSender] = {}
        try:
            self._model = await self.load(settings)
        except LoadError as error:  # Serve's status does not say which version it is about.
            raise LoadError(f"[{version}] {error}") from error
        # Until this returns, Serve sends it no request, and stops no more old replicas.
        await until_released(serve.get_replica_context().app_name, version)

    async def load(self, settings: ModelSettings) -> ModelService:
        choose_gaudi_mode(os.environ)
        turn_bars_off()
        for package in ("pool", "llm"):
            logging.getLogger(package).setLevel(logging.INFO)
        # Serve has replaced sys.stderr with its own logger, which is kept quiet.
        logging.basicConfig(stream=sys.__stderr__, format="%(asctime)s %(levelname)s %(message)s")
        collect_garbage_less_often()
        from pool.local_model import LocalModel  # Imports torch, which a frontend has no use for.

        prepare_process()
        model = await (await asyncio.to_thread(LocalModel.load, settings)).__aenter__()

        async def exit_if_the_engine_fails() -> None:
            while not model.has_failed:
                await asyncio.sleep(0.1)
            os._exit(1)  # The quickest way to tell both Serve and the frontends.

        self._watch = asyncio.create_task(exit_if_the_engine_fails())
        return model

    async def generate(self, call: Call, route: object) -> str:
        """Runs a request and sends its frames. Returns why they could not be sent, or "".

        The call lasts as long as the request, so that Serve can count and cancel it. Only the
        router reads `route`.
        """
        sender, end = self._sender_for(call), End()
        await sender.has_tried.wait()
        sender.send(call.request_id, [])  # An empty frame says that the request is accepted.
        try:
            async with aclosing(self._model.generate(pickle.loads(call.request))) as batches:
                await sender.send_events(call.request_id, batches)
        except (RequestError, OverloadedError, UnavailableError, GenerationError) as error:
            end = End.of(error)
        sender.send(call.request_id, end)
        return sender.fault

    async def report(self) -> Report:
        name = serve.get_replica_context().replica_id.unique_id
        return Report(replica=name, version=self._version, stats=self._model.stats())

    def _sender_for(self, call: Call) -> EventSender:
        if call.frontend not in self._senders or self._senders[call.frontend].fault:
            self._senders = {frontend: s for frontend, s in self._senders.items() if not s.fault}
            self._senders[call.frontend] = EventSender(call.frontend)
        return self._senders[call.frontend]
