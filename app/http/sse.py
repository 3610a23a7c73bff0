"""Streams JSON as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import msgspec
from aiohttp import web
from sse_starlette import ServerSentEvent

from app.http.errors import as_api_error
from app.http.record import RECORD
from app.wire.reply import Json

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_KEEP_ALIVE = ServerSentEvent(comment="keep-alive", sep="\n").encode()
# JSON allows these raw, but some clients split lines on them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def frame(payload: Json | str) -> bytes:
    """A string, such as `[DONE]`, is sent as it is; anything else as JSON, named by its `type`."""
    if isinstance(payload, str):
        return ServerSentEvent(payload, sep="\n").encode()
    text = msgspec.json.encode(payload).decode()
    if not text.isascii():
        text = text.translate(_LINE_BREAKS)
    return ServerSentEvent(text, event=payload.get("type"), sep="\n").encode()


async def stream(
    request: web.Request,
    batches: AsyncIterator[list[Json | str]],
    ending: Callable[[Json], list[Json]],
    keep_alive_seconds: float,
) -> web.StreamResponse:
    """Sends each batch in one write. An error before any byte is still a plain HTTP error.

    `ending` makes a later error's body into the stream's last events.
    """
    writer = _Writer(request)
    keep_alive = asyncio.create_task(writer.keep_alive(keep_alive_seconds))
    with contextlib.suppress(ConnectionError):  # The client has left.
        try:
            async for batch in batches:
                if batch:
                    await writer.write(b"".join(map(frame, batch)))
        except Exception as error:
            if not writer.response.prepared:
                raise
            failure = as_api_error(error, request)
            request[RECORD].status = failure.status
            await writer.write(b"".join(map(frame, ending(failure.body(request)))))
        finally:
            keep_alive.cancel()
    return writer.response


class _Writer:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers=_HEADERS)
        self._last_write = time.monotonic()
        self._lock = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        async with self._lock:
            await self.response.prepare(self._request)
            await self.response.write(data)
            self._last_write = time.monotonic()

    async def keep_alive(self, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):
            while seconds:
                if (remaining := self._last_write + seconds - time.monotonic()) > 0:
                    await asyncio.sleep(remaining)
                else:
                    await self.write(_KEEP_ALIVE)
