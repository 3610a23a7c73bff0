"""Reads request bodies within limits of size and time, and of memory for all of them together."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from app.http.errors import ApiError
from app.http.offload import decoding
from app.http.record import RECORD
from llm.errors import OverloadedError

# All open requests together may hold this many of the largest bodies.
BODIES_AT_ONCE = 16
# So that large requests cannot lock ordinary ones out.
_ALWAYS_ADMITTED_BYTES = 64 << 10
_SLOWEST_BYTES_A_SECOND = 8 << 10
# Closing on a client that is still sending would keep the refusal from it.
_MOST_DISCARDED_BYTES, _DISCARD_SECONDS = 128 << 20, 10


class Bodies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held: Counter[str] = Counter()  # By key.

    @asynccontextmanager
    async def read(self, request: web.Request, timeout_seconds: float) -> AsyncIterator[bytes]:
        """The body counts as held until the block ends, since what is decoded from it lives on."""
        if (request.content_length or 0) > self._max_bytes:
            raise web.HTTPRequestEntityTooLarge(self._max_bytes)
        pieces, size, deadline = [], 0, time.monotonic() + timeout_seconds
        scope = request[RECORD].scope
        try:
            while piece := await _next_piece(request, deadline):
                pieces.append(piece)
                size += len(piece)
                self._held[scope] += len(piece)
                if size > self._max_bytes:
                    raise web.HTTPRequestEntityTooLarge(self._max_bytes)
                if size > _ALWAYS_ADMITTED_BYTES:
                    self._refuse_beyond_share(scope)
                    await asyncio.sleep(0)  # A compressed body is inflated without any wait.
                earned = len(piece) / _SLOWEST_BYTES_A_SECOND
                deadline = min(deadline + earned, time.monotonic() + timeout_seconds)
            body = await decoding(request, partial(b"".join, pieces))
            pieces.clear()
            yield body
        finally:
            self._held -= Counter({scope: size})

    def _refuse_beyond_share(self, scope: str) -> None:
        """A key within its equal share goes on, even if others took all before it came."""
        budget = BODIES_AT_ONCE * self._max_bytes
        if self._held.total() > budget:
            keys = sum(held > _ALWAYS_ADMITTED_BYTES for held in self._held.values())
            if self._held[scope] > max(budget // keys, self._max_bytes):
                raise OverloadedError("The server holds too many large requests.")


async def discard_rest(request: web.BaseRequest) -> bool:
    """Skips what is unread of a compressed body, within limits. Returns whether it ended.

    aiohttp would inflate all of it, which may be gigabytes, without letting anything else run.
    """
    content, most = request.content, _MOST_DISCARDED_BYTES + request.content.total_bytes
    with suppress(TimeoutError, ConnectionError, web.RequestPayloadError, HttpProcessingError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while content.total_bytes < most and await content.readany():
                await asyncio.sleep(0)
    return content.is_eof()


async def _next_piece(request: web.Request, deadline: float) -> bytes:
    try:
        async with asyncio.timeout_at(deadline):
            return await request.content.readany()
    except TimeoutError:
        raise ApiError(408, "The request's body came too slowly.", code="request_timeout") from None
