"""A model served from this process: its graph queue in front of its engine."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from llm.engine.capacity import row_ceiling
from llm.errors import LoadError, RequestError
from llm.events import Event, Started, ends_stream
from llm.hardware import usable_threads
from llm.loading import Model, load_model
from llm.request import Request
from pool.graph_queue import GraphQueue
from pool.service import Stats
from pool.settings import ModelSettings
from pool.sizing import PoolSize, size_pool

log = logging.getLogger(__name__)

# More than one, so that a huge prompt holds nobody up; few, since the kernels need the cores.
TOKENIZER_THREADS = 4


class LocalModel:
    """Serves inside `async with`."""

    def __init__(self, model: Model, size: PoolSize, settings: ModelSettings) -> None:
        self._model = model
        self.queue = GraphQueue(size, settings.max_waiting, model.build_context)
        self._trusts_templates = settings.trust_request_chat_template
        self._tokenizers = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        ceiling = row_ceiling(settings, usable_threads())
        size = size_pool(settings.graph_queue_size, ceiling, os.environ)
        if size.pooled and settings.trust_request_chat_template:
            raise LoadError("trust-request-chat-template needs the pool off: --graph-queue-size 0")
        served = cls(load_model(settings, size.slots), size, settings)
        log.info("Graph queue: %s", size)
        return served

    async def __aenter__(self) -> Self:
        self._model.engine.start(asyncio.get_running_loop().call_soon_threadsafe)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tokenizers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._model.engine.stop)

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        self._refuse_load_time_settings(request)
        engine, loop = self._model.engine, asyncio.get_running_loop()
        with self.queue.enter() as ticket:
            job = await loop.run_in_executor(self._tokenizers, self._model.jobs.prepare, request)
            slot = await self.queue.lease(ticket)
            inbox: asyncio.Queue[list[Event]] = asyncio.Queue()
            engine.submit(slot.context, job, slot.observe(inbox.put_nowait))
            try:
                events: list[Event] = [Started()]
                while not ends_stream(events):
                    yield events
                    events = await inbox.get()
                    while not inbox.empty():
                        events += inbox.get_nowait()
            finally:
                engine.withdraw(slot.context)
        # After the lease: a client that is slow to take its last events holds no slot.
        yield events

    def stats(self) -> Stats:
        queue = self.queue
        return Stats(
            engine=self._model.engine.stats(),
            max_model_len=self._model.jobs.max_model_len,
            slots_free=queue.free,
            slots_busy=queue.size.slots - queue.free,
            slots_built=queue.slots_built,
            waiting_for_slot=queue.waiting,
        )

    def _refuse_load_time_settings(self, request: Request) -> None:
        if request.chat_template is not None and not self._trusts_templates:
            raise RequestError(
                "A request cannot bring its own chat_template, unless the server runs with "
                "--graph-queue-size 0 and --trust-request-chat-template.",
                "chat_template",
            )
