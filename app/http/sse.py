"""Streams JSON as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import cache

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


def frames(chunks: Iterable[Chunk], is_long: bool = False) -> Iterator[Fragment]:
    """A string, such as `[DONE]`, is sent as it is; anything else as JSON, named by its `type`.

    With `is_long`, JSON is encoded in calls that are each short.
    """
    for chunk in chunks:
        if isinstance(chunk, str):
            yield ServerSentEvent(chunk, sep="\n").encode()
            continue
        head, tail = _around_json(chunk.get("type"))
        yield head
        yield from fragments(chunk) if is_long else (encode(chunk),)
        yield tail


@cache
def _around_json(name: str | None) -> tuple[bytes, bytes]:
    """Our JSON has no line break, so all events of one name differ in nothing else."""
    head, _, tail = ServerSentEvent("{}", event=name, sep="\n").encode().partition(b"{}")
    return head, tail


class Stream:
    """A response that starts with its first write, and that comments keep alive."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers=_HEADERS)
        self._last_write = time.monotonic()
        self._lock = asyncio.Lock()

    async def run(
        self,
        write_all: Awaitable[None],
        write_error: Callable[[Json], Awaitable[None]],
        keep_alive_seconds: float,
    ) -> web.StreamResponse:
        """An error before any byte is still a plain HTTP error. A later one ends the stream."""
        keep_alive = asyncio.create_task(self._keep_alive(keep_alive_seconds))
        with contextlib.suppress(ConnectionError):  # The client has left.
            try:
                # In a task of its own, so that a token does not resume every middleware.
                await asyncio.ensure_future(write_all)
            except Exception as error:
                if not self.response.prepared:
                    raise
                failure = as_api_error(error, self._request)
                self._request[RECORD].status = failure.status
                await write_error(failure.body(self._request))
            finally:
                keep_alive.cancel()
        return self.response

    async def write(self, pieces: list[Fragment]) -> None:
        """Sends whole events, which the pieces may cut anywhere."""
        async with self._lock:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            await self.response.write(pieces[0])
            for piece in pieces[1:]:
                await asyncio.sleep(0)  # Writing to a fast reader never waits.
                await self.response.write(piece)
            self._last_write = time.monotonic()

    async def _keep_alive(self, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):
            while seconds:
                if (remaining := self._last_write + seconds - time.monotonic()) > 0:
                    await asyncio.sleep(remaining)
                else:
                    await self.write([_KEEP_ALIVE])
