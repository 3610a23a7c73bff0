"""Reads request bodies within limits of size and time, and of memory for all of them together."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from app.http.errors import ApiError
from app.http.held_bytes import ALWAYS_ADMITTED_BYTES, HeldBytes
from app.http.offload import decoding
from app.http.record import RECORD

_SLOWEST_BYTES_A_SECOND = 8 << 10
# Closing on a client that is still sending would keep the refusal from it.
_MOST_DISCARDED_BYTES, _DISCARD_SECONDS = 128 << 20, 10


@asynccontextmanager
async def read_body(
    request: web.Request, held: HeldBytes, timeout_seconds: float
) -> AsyncIterator[bytes]:
    """The body counts as held until the block ends, since what is decoded from it lives on."""
    if (request.content_length or 0) > held.max_body_bytes:
        raise web.HTTPRequestEntityTooLarge(held.max_body_bytes)
    pieces, size, deadline = [], 0, time.monotonic() + timeout_seconds
    with held.holding(request[RECORD].scope) as hold:
        while piece := await _next_piece(request, deadline):
            pieces.append(piece)
            if (size := size + len(piece)) > held.max_body_bytes:
                raise web.HTTPRequestEntityTooLarge(held.max_body_bytes)
            hold(len(piece))
            if size > ALWAYS_ADMITTED_BYTES:
                await asyncio.sleep(0)  # A compressed body is inflated without any wait.
            earned = len(piece) / _SLOWEST_BYTES_A_SECOND
            deadline = min(deadline + earned, time.monotonic() + timeout_seconds)
        body = await decoding(request, partial(b"".join, pieces))
        pieces.clear()
        yield body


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
