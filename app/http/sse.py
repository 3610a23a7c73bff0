"""Streams JSON as server-sent events."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web
from sse_starlette import ServerSentEvent

from app.http.errors import as_api_error

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
# JSON allows these raw, but some clients split lines on them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def frame(payload: Any) -> bytes:
    """A string, such as `[DONE]`, is sent as it is; anything else as JSON."""
    text = payload if isinstance(payload, str) else msgspec.json.encode(payload).decode()
    if not text.isascii():
        text = text.translate(_LINE_BREAKS)
    return ServerSentEvent(text, sep="\n").encode()


async def stream(request: web.Request, batches: AsyncIterator[list[Any]]) -> web.StreamResponse:
    """Sends each batch in one write. An error before the first is still a plain HTTP error."""
    first = await anext(batches)
    response = web.StreamResponse(headers=_HEADERS)
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(request)
        await response.write(b"".join(map(frame, first)))
        try:
            async for batch in batches:
                if batch:
                    await response.write(b"".join(map(frame, batch)))
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(frame(as_api_error(error, request).body))
    return response
