"""Does the work on a large request or reply on a thread, and small work at once."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from app.http.record import RECORD
from llm.hardware import return_freed_memory
from pool.fair_threads import FairThreads

Result = TypeVar("Result")

# Work on this much takes a few milliseconds at worst, and often less than a switch of threads.
INLINE_BYTES = 16 << 10
_TRIMMED_BYTES = 1 << 20


class _Trimmer:
    """Gives back what a large request has freed. The heap would otherwise keep its peak."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "trimmer")
        self._latest: Future[None] | None = None

    def trim_soon(self, _: object) -> None:
        if not self._latest or self._latest.running() or self._latest.done():
            self._latest = self._thread.submit(self._trim)

    @staticmethod
    def _trim() -> None:
        time.sleep(0.1)  # The connection lets go of the reply a moment after the request ends.
        return_freed_memory()


_TRIMMER = _Trimmer()
# They are apart, so that a running stream never waits behind its key's next bodies.
_DECODERS, _RENDERERS = FairThreads("decoder"), FairThreads("renderer")


async def decoding(http: web.Request, work: Callable[[], Result], stored_bytes: int = 0) -> Result:
    """Runs work that grows with the request's body, and with what it reads from the store."""
    return await _run(_DECODERS, http, http.content.total_bytes + stored_bytes, work)


async def rendering(http: web.Request, nbytes: int, work: Callable[[], Result]) -> Result:
    return await _run(_RENDERERS, http, nbytes, work)


async def _run(
    threads: FairThreads, http: web.Request, nbytes: int, work: Callable[[], Result]
) -> Result:
    if nbytes <= INLINE_BYTES:
        return work()
    if nbytes > _TRIMMED_BYTES and (request_task := asyncio.current_task()):
        request_task.add_done_callback(_TRIMMER.trim_soon)
    return await threads.run(http[RECORD].scope, nbytes, work)
