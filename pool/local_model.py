"""A model served from this process: its graph queue in front of its engine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Self

from llm.engine.trial import try_generating
from llm.errors import OverloadedError, RequestError
from llm.frontend.events import Event
from llm.frontend.request import Chat, Request
from llm.memory.kept_weights import WeightsKey
from llm.memory.ledger import Ledger
from pool.answer_validation import validated
from pool.event_throttle import EventThrottle
from pool.graph_queue import GraphQueue
from pool.pending_model import PendingModel, pool_size
from pool.preparation import Preparation, events_without_model
from pool.request_runner import RequestRunner
from pool.service import Stats
from pool.settings import ModelSettings
from pool.sizing import PoolSize


class LocalModel:
    """Serves requests while it is entered with `async with`."""

    def __init__(self, pending: PendingModel) -> None:
        """Loads the model."""
        self._model = model = pending.load()
        self.settings = settings = pending.settings
        self.queue = GraphQueue(pending.size, settings.max_waiting, model.build_context)
        self.device = model.device
        self.account = model.account
        # On a card, these two let a reload keep its weights, or bring it back.
        self.origin, self.weights = pending.origin, pending.weights
        self.open_requests = 0
        self._preparation = Preparation(model.jobs)
        model.engine.keep_steps_within(settings.max_step_seconds)

    @classmethod
    def load(cls, settings: ModelSettings) -> Self:
        """A process's only model, once it has passed its trial."""
        local = cls(PendingModel(settings, Ledger()))
        local.try_generating()
        return local

    def has_weights(self, key: WeightsKey) -> bool:
        return self.origin is not None and self.origin.weights_key == key

    def try_generating(self) -> None:
        try_generating(self._model.engine.core.runner)

    @property
    def is_idle(self) -> bool:
        """Whether it can be closed. A step that outlives its clients still needs the watchdog."""
        return not self.open_requests and (self.has_failed or not self._model.engine.is_busy)

    @property
    def has_failed(self) -> bool:
        return self._model.engine.has_failed

    @property
    def has_hung(self) -> bool:
        return self._model.engine.has_hung

    def pool_size_for(self, settings: ModelSettings) -> PoolSize:
        return pool_size(
            settings, self._model.engine.core.slots.count, self._model.processor_factory
        )

    def retune(self, settings: ModelSettings) -> None:
        """Applies new settings for the pool and its time limits. The engine's must be the same."""
        self.queue.resize(self.pool_size_for(settings), settings.max_waiting)
        self._model.engine.keep_steps_within(settings.max_step_seconds)
        self.settings = settings

    @property
    def swaps_adapters(self) -> bool:
        """Whether its adapters can change while it serves."""
        return self._model.swaps_adapters

    def load_adapters(self, settings: ModelSettings) -> Callable[[], None]:
        """Loads the new adapters, which is slow. Calling the result puts them to use."""
        adapters = self._model.load_adapters(settings.lora_modules or {})
        return partial(self._model.use_adapters, adapters)

    async def __aenter__(self) -> Self:
        self._model.engine.start(EventThrottle().post)
        self._watchdog = asyncio.create_task(self._watch_engine())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watchdog.cancel()
        await asyncio.to_thread(self._model.engine.stop)
        self._model.engine.fail_open_requests()

    async def generate(
        self, request: Request, waiting_since: float | None = None
    ) -> AsyncGenerator[list[Event], None]:
        """Yields a request's events. `waiting_since` is given if it waited at another model."""
        self._refuse_what_no_slot_can_serve(request)
        since, limit = waiting_since or time.monotonic(), self.settings.max_wait_seconds
        if not (has_moved := waiting_since is not None):
            self._refuse_a_stream_that_would_wait_too_long(request)
        self.open_requests += 1
        try:
            with self.queue.enter(request.tenant, request.priority, has_moved) as ticket:
                groups = await self._preparation.choices_of(request)
                if not (first := groups[0][0]).needs_model:
                    yield await events_without_model(groups)
                    return
                runner = RequestRunner(self.queue, ticket, self._model.engine)
                async with aclosing(runner.run(groups, since + limit if limit else None)) as run:
                    async for events in validated(run, request, first.grammar):
                        yield events
        finally:
            self.open_requests -= 1

    def stats(self) -> Stats:
        queue = self.queue
        return Stats(
            engine=self._model.engine.stats(),
            facts=self._model.facts,
            max_model_len=self._model.jobs.max_model_len,
            task=self._model.jobs.task,
            pool=queue.size,
            slots_free=queue.free,
            slots_busy=queue.busy,
            slots_built=queue.slots_built,
            waiting_for_slot=queue.waiting,
            reads_images=self._model.engine.images is not None,
        )

    async def _watch_engine(self) -> None:
        while True:
            await asyncio.sleep(1)
            if failure := self.device.failure:
                self._model.engine.note_lost_rank(failure)
            self._model.engine.watch(self.settings.max_step_seconds)

    def _refuse_a_stream_that_would_wait_too_long(self, request: Request) -> None:
        """Later its keep-alive comments will have sent a 200, after which clients never retry."""
        if not (request.is_streamed and (limit := self.settings.max_wait_seconds)):
            return
        if (wait := self.queue.foreseen_wait(request.tenant, request.priority)) > limit:
            raise OverloadedError(
                f"The server is at capacity: the wait for a slot would be about {wait:.0f} seconds."
            )

    def _refuse_what_no_slot_can_serve(self, request: Request) -> None:
        if request.n > (slots := self.queue.size.slots):
            raise RequestError(f"n can be at most {slots}, the number of this model's slots.", "n")
        has_template = any(isinstance(p, Chat) and p.template is not None for p in request.prompts)
        if has_template and not self.settings.trust_request_chat_template:
            raise RequestError(
                "A request cannot bring its own chat_template, unless the server runs with "
                "--graph-queue-size 0 and --trust-request-chat-template.",
                "chat_template",
            )
