"""Turns requests into jobs, away from the event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar
from weakref import WeakValueDictionary

from llm.errors import RequestError
from llm.frontend.events import Event, Started
from llm.frontend.grammar.compiler import Compilation
from llm.frontend.job import Job
from llm.frontend.job_factory import JobFactory, PendingJob
from llm.frontend.request import Request
from pool.fair_threads import FairThreads

Item = TypeVar("Item")

_JOBS_AT_A_TIME = 64  # Copying this many takes the event loop about a millisecond.


class Preparation:
    """Tokenizes prompts and compiles grammars, each on threads of its own."""

    def __init__(self, jobs: JobFactory) -> None:
        self._jobs = jobs
        self._tokenizers = FairThreads("tokenizer")
        self._compilers = FairThreads("grammar")
        # A tenant's requests for one grammar wait here, and not each on one of its threads.
        self._locks: WeakValueDictionary[tuple[Compilation, str], asyncio.Lock]
        self._locks = WeakValueDictionary()
        if jobs.task == "generate":
            jobs.vocabulary.warm_up()

    async def choices_of(self, request: Request) -> list[list[Job]]:
        """Returns each prompt's jobs, one for each of its choices."""
        prepare = partial(self._jobs.prepare, request)
        # The size of an image's file sets no bound on the work of decoding it.
        nbytes = math.inf if request.images else request.nbytes
        pending = await self._tokenizers.run(request.tenant, nbytes, prepare)
        return [
            (await self._with_grammar(each, request.tenant)).as_choices(index, request.n)
            async for index, each in _yielding(enumerate(pending))
        ]

    async def _with_grammar(self, pending: PendingJob, tenant: str) -> Job:
        if (compilation := pending.grammar) is None:
            return pending.job
        async with self._locks.setdefault((compilation, tenant), asyncio.Lock()):
            if not compilation.is_done:
                await self._compilers.run(tenant, compilation.nbytes, compilation.result)
        grammar = compilation.result()
        if isinstance(grammar, RequestError):
            raise RequestError(str(grammar), grammar.param)
        return replace(pending.job, grammar=grammar)


async def events_without_model(groups: list[list[Job]]) -> list[Event]:
    """Returns all the events of a request that only tokenizes."""
    echoes = [job.events_without_model() async for job in _yielding(chain(*groups))]
    return [Started(sum(len(jobs[0].prompt) for jobs in groups)), *chain(*echoes)]


async def _yielding(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Lets the event loop run now and then. A request may have thousands of prompts."""
    for count, item in enumerate(items, 1):
        yield item
        if count % _JOBS_AT_A_TIME == 0:
            await asyncio.sleep(0)
