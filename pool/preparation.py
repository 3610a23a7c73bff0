"""Turns requests into jobs, away from the event loop."""

import asyncio
import threading
from dataclasses import replace
from functools import partial

from llm.errors import RequestError
from llm.frontend.job import Job
from llm.frontend.job_factory import JobFactory, PendingJob
from llm.frontend.request import Request
from pool.fair_threads import FairThreads


class Preparation:
    def __init__(self, jobs: JobFactory) -> None:
        self._jobs = jobs
        self._tokenizers = FairThreads("tokenizer")

    def start(self) -> None:
        self._jobs.grammars.warm_up()

    def close(self) -> None:
        self._jobs.grammars.close()

    async def jobs_of(self, request: Request) -> list[Job]:
        """Returns a job for each prompt."""
        abandoned = threading.Event()
        prepare = partial(self._jobs.prepare, request, abandoned)
        try:
            pending = await self._tokenizers.run(request.tenant, request.nbytes, prepare)
        finally:
            abandoned.set()  # Cancelling this task does not stop the thread.
        return [await _with_grammar(each) for each in pending]


async def _with_grammar(pending: PendingJob) -> Job:
    if pending.grammar is None:
        return pending.job
    if not pending.grammar.done():
        await asyncio.shield(asyncio.wrap_future(pending.grammar))
    grammar = pending.grammar.result()
    if isinstance(grammar, RequestError):
        raise RequestError(str(grammar), grammar.param)
    return replace(pending.job, grammar=grammar)
