"""Streams JSON as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

from aiohttp import web
from sse_starlette import ServerSentEvent

from app.http.errors import as_api_error
from app.http.record import RECORD
from app.wire.encoding import Fragment, encode, fragments
from app.wire.reply import Chunk, Json

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_KEEP_ALIVE = ServerSentEvent(comment="keep-alive", sep="\n").encode()


def frame(chunk: Chunk) -> bytes:
    """A string, such as `[DONE]`, is sent as it is; anything else as JSON, named by its `type`."""
    if isinstance(chunk, str):
        return ServerSentEvent(chunk, sep="\n").encode()
    return ServerSentEvent(encode(chunk).decode(), event=chunk.get("type"), sep="\n").encode()


def long_frames(chunks: Iterable[Chunk]) -> Iterator[Fragment]:
    """Yields the same bytes as `frame`, in fragments."""
    for chunk in chunks:
        if isinstance(chunk, str):
            yield frame(chunk)
            continue
        empty = ServerSentEvent("{}", event=chunk.get("type"), sep="\n").encode()
        head, _, tail = empty.partition(b"{}")
        yield head
        yield from fragments(chunk)
        yield tail


async def stream(
    request: web.Request,
    batches: AsyncIterator[list[Fragment]],
    ending: Callable[[Json], Awaitable[list[Fragment]]],
    keep_alive_seconds: float,
) -> web.StreamResponse:
    """Sends each batch of frames. An error before any byte is still a plain HTTP error.

    `ending` makes a later error's body into the stream's last events.
    """
    writer = _Writer(request)
    keep_alive = asyncio.create_task(writer.keep_alive(keep_alive_seconds))
    with contextlib.suppress(ConnectionError):  # The client has left.
        try:
            async for batch in batches:
                if batch:
                    await writer.write(batch)
        except Exception as error:
            if not writer.response.prepared:
                raise
            failure = as_api_error(error, request)
            request[RECORD].status = failure.status
            await writer.write(await ending(failure.body(request)))
        finally:
            keep_alive.cancel()
    return writer.response


class _Writer:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers=_HEADERS)
        self._last_write = time.monotonic()
        self._lock = asyncio.Lock()

    async def write(self, pieces: list[Fragment]) -> None:
        async with self._lock:
            await self.response.prepare(self._request)
            for index, piece in enumerate(pieces):
                if index:
                    await asyncio.sleep(0)  # Writing to a fast reader never waits.
                await self.response.write(piece)
            self._last_write = time.monotonic()

    async def keep_alive(self, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):
            while seconds:
                if (remaining := self._last_write + seconds - time.monotonic()) > 0:
                    await asyncio.sleep(remaining)
                else:
                    await self.write([_KEEP_ALIVE])
