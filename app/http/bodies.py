"""Reads request bodies within limits of size and time, and of memory for all of them together."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from app.http.errors import ApiError
from llm.errors import OverloadedError

# All open requests together may hold this many of the largest bodies.
BODIES_AT_ONCE = 16
# So that large requests cannot lock ordinary ones out.
_ALWAYS_ADMITTED_BYTES = 64 << 10
_SLOWEST_BYTES_A_SECOND = 8 << 10


class Bodies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = 0

    @asynccontextmanager
    async def read(self, request: web.Request, timeout_seconds: float) -> AsyncIterator[bytes]:
        """The body counts as held until the block ends, since what is decoded from it lives on."""
        if (request.content_length or 0) > self._max_bytes:
            raise web.HTTPRequestEntityTooLarge(self._max_bytes)
        pieces, size, deadline = [], 0, time.monotonic() + timeout_seconds
        try:
            while piece := await _next_piece(request, deadline):
                pieces.append(piece)
                size += len(piece)
                self._held += len(piece)
                if size > self._max_bytes:
                    raise web.HTTPRequestEntityTooLarge(self._max_bytes)
                if size > _ALWAYS_ADMITTED_BYTES and self._held > BODIES_AT_ONCE * self._max_bytes:
                    raise OverloadedError("The server holds too many large requests.")
                earned = len(piece) / _SLOWEST_BYTES_A_SECOND
                deadline = min(deadline + earned, time.monotonic() + timeout_seconds)
            body = b"".join(pieces)
            pieces.clear()
            yield body
        finally:
            self._held -= size


async def _next_piece(request: web.Request, deadline: float) -> bytes:
    try:
        async with asyncio.timeout_at(deadline):
            return await request.content.readany()
    except TimeoutError:
        raise ApiError(408, "The request's body came too slowly.", code="request_timeout") from None
