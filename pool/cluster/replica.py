"""One replica: one pool and one engine, in a process that Ray Serve places and restarts."""

import asyncio
import logging
import os
import pickle
import weakref
from contextlib import aclosing
from typing import Any, NamedTuple

from ray import serve

from llm.devices.gaudi_mode import choose_gaudi_mode
from llm.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from pool.cluster.mail import End, Outbox
from pool.process import prepare_process
from pool.service import ModelService, Stats
from pool.settings import ModelSettings

log = logging.getLogger(__name__)


class Call(NamedTuple):
    request: bytes  # Pickled.
    door: str
    letterbox: Any
    number: int


class Report(NamedTuple):
    replica: str
    version: str
    stats: Stats


class Replica:
    """Serve awaits the constructor."""

    async def __init__(self, settings: ModelSettings, version: str) -> None:  # type: ignore[misc]
        self._version = version
        # One lives for as long as its door has a request here.
        self._outboxes: weakref.WeakValueDictionary[str, Outbox] = weakref.WeakValueDictionary()
        self._model = await self.load(settings)

    async def load(self, settings: ModelSettings) -> ModelService:
        choose_gaudi_mode(os.environ)
        for package in ("pool", "llm"):
            logging.getLogger(package).setLevel(logging.INFO)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        from pool.local_model import LocalModel  # Imports torch, which a front door has no use for.

        prepare_process()
        model = await (await asyncio.to_thread(LocalModel.load, settings)).__aenter__()

        async def end_with_the_engine() -> None:
            while not model.has_failed:
                await asyncio.sleep(0.1)
            os._exit(1)  # The quickest way to tell both Serve and the front doors.

        self._watch = asyncio.create_task(end_with_the_engine())
        return model

    async def generate(self, call: Call, route: object) -> bool:
        """Open while the request is, for Serve to count and cancel. Whether its letters arrived.

        `route` is for the router.
        """
        outbox = self._outboxes.get(call.door)
        if not outbox or outbox.is_broken:
            outbox = self._outboxes[call.door] = Outbox(call.letterbox)
        end = End()
        try:
            async with aclosing(self._model.generate(pickle.loads(call.request))) as batches:
                async for events in batches:
                    if outbox.is_broken:
                        return False
                    outbox.send(call.number, events)
        except (RequestError, OverloadedError, UnavailableError, GenerationError) as error:
            end = End.of(error)
        await asyncio.shield(outbox.send(call.number, end))
        return not outbox.is_broken

    async def report(self) -> Report:
        name = serve.get_replica_context().replica_id.unique_id
        return Report(name, self._version, self._model.stats())
