"""A model served from this process: its graph queue in front of its engine."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from llm.devices.choice import find_device
from llm.engine.capacity import row_ceiling
from llm.errors import LoadError, RequestError
from llm.events import Event, Started
from llm.hardware import usable_threads
from llm.job import Job
from llm.job_factory import Draft
from llm.loading import Model, load_model
from llm.request import Chat, Request
from llm.sampling.hook import is_reusable, load_factory
from pool.choices import Choices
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
        device = find_device(settings)
        ceiling = row_ceiling(settings, usable_threads(), device.is_card)
        hook = load_factory(settings.logits_processor) if settings.logits_processor else None
        has_single_use_hook = hook is not None and not is_reusable(hook)
        size = size_pool(settings.graph_queue_size, ceiling, os.environ, has_single_use_hook)
        if size.pooled and settings.trust_request_chat_template:
            raise LoadError("trust-request-chat-template needs the pool off: --graph-queue-size 0")
        served = cls(load_model(settings, device, size.slots, hook), size, settings)
        log.info("Graph queue: %s", size)
        return served

    async def __aenter__(self) -> Self:
        self._model.engine.start(asyncio.get_running_loop().call_soon_threadsafe)
        self._model.jobs.grammars.warm_up()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tokenizers.shutdown(wait=False, cancel_futures=True)
        self._model.jobs.grammars.close()
        await asyncio.to_thread(self._model.engine.stop)

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        self._refuse_what_no_slot_can_serve(request)
        with self.queue.enter() as ticket:
            jobs = await self._prepare(request)
            groups = [job.as_choices(index, request.n) for index, job in enumerate(jobs)]
            if not jobs[0].needs_model:
                choices = (job for group in groups for job in group)
                yield [Started(), *(event for c in choices for event in c.events_without_model())]
                return
            running = Choices(self.queue, ticket, self._model.engine).run(groups)
            async with aclosing(running):
                async for events in running:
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

    async def _prepare(self, request: Request) -> list[Job]:
        run = asyncio.get_running_loop().run_in_executor
        drafts = await run(self._tokenizers, self._model.jobs.draft, request)
        return [await _with_grammar(draft) for draft in drafts]

    def _refuse_what_no_slot_can_serve(self, request: Request) -> None:
        if request.n > (slots := self.queue.size.slots):
            raise RequestError(f"n can be at most {slots}, the number of this model's slots.", "n")
        has_template = any(isinstance(p, Chat) and p.template is not None for p in request.prompts)
        if has_template and not self._trusts_templates:
            raise RequestError(
                "A request cannot bring its own chat_template, unless the server runs with "
                "--graph-queue-size 0 and --trust-request-chat-template.",
                "chat_template",
            )


async def _with_grammar(draft: Draft) -> Job:
    if draft.grammar is None:
        return draft.job
    grammar = await asyncio.shield(asyncio.wrap_future(draft.grammar))
    if isinstance(grammar, RequestError):
        raise RequestError(str(grammar), grammar.param)
    return replace(draft.job, grammar=grammar)
