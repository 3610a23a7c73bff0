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
from pool.cluster.letters import End
from pool.cluster.mail import Door, Outbox
from pool.process import prepare_process
from pool.service import ModelService, Stats
from pool.settings import ModelSettings


class Call(NamedTuple):
    request: bytes  # Pickled.
    door: Door
    number: int


class Report(NamedTuple):
    replica: str
    version: str
    stats: Stats


class Replica:
    """Serve awaits the constructor."""

    async def __init__(self, settings: ModelSettings, version: str) -> None:  # type: ignore[misc]
        self._version = version
        self._outboxes: dict[Door, Outbox] = {}
        try:
            self._model = await self.load(settings)
        except LoadError as error:  # Serve's status does not say which version it is about.
            raise LoadError(f"[{version}] {error}") from error

    async def load(self, settings: ModelSettings) -> ModelService:
        choose_gaudi_mode(os.environ)
        for package in ("pool", "llm"):
            logging.getLogger(package).setLevel(logging.INFO)
        # Serve has replaced sys.stderr with its own logger, which is kept quiet.
        logging.basicConfig(stream=sys.__stderr__, format="%(asctime)s %(levelname)s %(message)s")
        from pool.local_model import LocalModel  # Imports torch, which a front door has no use for.

        prepare_process()
        model = await (await asyncio.to_thread(LocalModel.load, settings)).__aenter__()

        async def end_with_the_engine() -> None:
            while not model.has_failed:
                await asyncio.sleep(0.1)
            os._exit(1)  # The quickest way to tell both Serve and the front doors.

        self._watch = asyncio.create_task(end_with_the_engine())
        return model

    async def generate(self, call: Call, route: object) -> str:
        """Open while the request is, for Serve to count and cancel. `route` is for the router.

        Returns why its letters could not be sent, if so.
        """
        outbox, end = self._outbox_for(call), End()
        await outbox.has_tried.wait()
        outbox.send(call.number, [])  # Says that it has been taken.
        try:
            async with aclosing(self._model.generate(pickle.loads(call.request))) as batches:
                async for events in batches:
                    if outbox.fault:
                        break
                    outbox.send(call.number, events)
        except (RequestError, OverloadedError, UnavailableError, GenerationError) as error:
            end = End.of(error)
        outbox.send(call.number, end)
        return outbox.fault

    async def report(self) -> Report:
        name = serve.get_replica_context().replica_id.unique_id
        return Report(name, self._version, self._model.stats())

    def _outbox_for(self, call: Call) -> Outbox:
        if call.door not in self._outboxes or self._outboxes[call.door].fault:
            self._outboxes = {door: box for door, box in self._outboxes.items() if not box.fault}
            self._outboxes[call.door] = Outbox(call.door)
        return self._outboxes[call.door]
