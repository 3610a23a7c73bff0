"""Does the work on a large request or reply on a thread, and small work at once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from app.http.record import RECORD
from app.wire.pacing import paced
from pool.fair_threads import FairThreads

Result = TypeVar("Result")

# Work on this much takes a few milliseconds at worst, and often less than a switch of threads.
INLINE_BYTES = 16 << 10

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
    abandoned = threading.Event()
    try:
        return await threads.run(http[RECORD].scope, nbytes, partial(paced, work, abandoned))
    finally:
        abandoned.set()  # Cancelling this task does not stop the thread.
