"""Turns requests into jobs, away from the event loop."""

import asyncio
from dataclasses import replace
from functools import partial

from llm.errors import RequestError
from llm.frontend.job import Job
from llm.frontend.job_factory import JobFactory, PendingJob
from llm.frontend.request import Request
from pool.fair_threads import LARGE_BYTES, FairThreads

_JOBS_AT_A_TIME = 256  # Copying this many takes the event loop a few milliseconds.


class Preparation:
    """Grammars have threads of their own, so a slow one delays only other uncached grammars."""

    def __init__(self, jobs: JobFactory) -> None:
        self._jobs = jobs
        self._tokenizers = FairThreads("tokenizer")
        self._compilers = FairThreads("grammar")
        if jobs.task == "generate":
            jobs.vocabulary.warm_up()

    async def jobs_of(self, request: Request) -> list[Job]:
        """Returns a job for each prompt."""
        prepare = partial(self._jobs.prepare, request)
        # However small its file is, an image is large work.
        nbytes = request.nbytes + (LARGE_BYTES + 1 if request.images else 0)
        pending = await self._tokenizers.run(request.tenant, nbytes, prepare)
        jobs: list[Job] = []
        for each in pending:
            jobs.append(await self._with_grammar(each, request.tenant))
            if len(jobs) % _JOBS_AT_A_TIME == 0:
                await asyncio.sleep(0)
        return jobs

    async def _with_grammar(self, pending: PendingJob, tenant: str) -> Job:
        if (compilation := pending.grammar) is None:
            return pending.job
        if not compilation.is_done:
            await self._compilers.run(tenant, compilation.nbytes, compilation.result)
        grammar = compilation.result()
        if isinstance(grammar, RequestError):
            raise RequestError(str(grammar), grammar.param)
        return replace(pending.job, grammar=grammar)
