"""Sends a reply, whole or as a stream. A large one is rendered on a thread and sent in pieces."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial

from aiohttp import web

from app.http import sse
from app.http.offload import INLINE_BYTES, Result, rendering
from app.wire.encoding import Fragment, as_pieces, encode, fragments
from app.wire.reply import Chunk, Json, Reply
from llm.frontend.events import Echo, Event, Failed, Finished, Started, Token

# Rendering an event, or one token's logprob, counts as work on this many bytes.
_EVENT_BYTES = 16

_Batches = AsyncIterator[list[Event]]


async def sized_response(
    http: web.Request, nbytes: int, render: Callable[[], object]
) -> web.Response:
    """Returns what `render` gives as JSON. `nbytes` says roughly how large that is."""
    if nbytes <= INLINE_BYTES:
        return response_of([encode(render())])
    return response_of(await rendering(http, nbytes, lambda: as_pieces(fragments(render()))))


def response_of(pieces: Sequence[Fragment]) -> web.Response:
    async def in_turn() -> AsyncIterator[Fragment]:
        for piece in pieces:
            yield piece
            await asyncio.sleep(0)  # Writing to a fast reader never waits.

    return web.Response(
        body=pieces[0] if len(pieces) == 1 else in_turn(),
        headers={"Content-Length": str(sum(map(len, pieces)))},
        content_type="application/json",
    )


class ReplySender:
    def __init__(self, http: web.Request, reply: Reply, request_bytes: int) -> None:
        self._http = http
        self._reply = reply
        self._nbytes = request_bytes if reply.repeats else 0  # Of all that is rendered so far.

    async def whole(self, batches: _Batches) -> web.Response:
        await self._render_each(batches, self._reply.collect, partial(rendering, self._http))
        return await sized_response(self._http, self._nbytes, self._reply.whole)

    async def stream(self, batches: _Batches, keep_alive_seconds: float) -> web.StreamResponse:
        reply, stream = self._reply, sse.Stream(self._http)

        async def write(nbytes: int, render: Callable[[], Iterable[Chunk]]) -> None:
            if nbytes > INLINE_BYTES:
                pieces = await rendering(self._http, nbytes, partial(_long_frames, render))
            else:
                pieces = [frames] if (frames := b"".join(sse.frames(render()))) else []
            if pieces:
                await stream.write(pieces)

        async def write_all() -> None:
            await self._render_each(batches, reply.chunks, write)
            await write(0, reply.last_chunks)

        async def write_error(error: Json) -> None:
            await write(self._nbytes if reply.repeats else 0, partial(reply.failure, error))

        return await stream.run(write_all(), write_error, keep_alive_seconds)

    async def _render_each(
        self,
        batches: _Batches,
        render: Callable[[list[Event]], Result],
        run: Callable[[int, Callable[[], Result]], Awaitable[None]],
    ) -> None:
        """Hands `run` each batch's rendering, with its size. A failure is raised in its place."""
        async for events in batches:
            nbytes, is_edge, failed = 0, False, None
            for index, event in enumerate(events):
                if isinstance(event, Token) and not event.logprobs:
                    nbytes += _EVENT_BYTES
                elif isinstance(event, Failed):
                    events, failed = events[:index], event
                    break
                else:
                    nbytes += _weight(event)
                    is_edge |= isinstance(event, (Started, Finished))
            self._nbytes += nbytes
            if is_edge and self._reply.repeats:
                nbytes = self._nbytes
            await run(nbytes, partial(render, events))
            if failed:
                raise failed.error()
            if self._reply.is_cut:
                return


def _long_frames(render: Callable[[], Iterable[Chunk]]) -> list[Fragment]:
    return as_pieces(sse.frames(render(), is_long=True))


def _weight(event: Event) -> int:
    nbytes = _EVENT_BYTES
    if isinstance(event, Echo):
        nbytes += len(event.text)
    if isinstance(event, Finished):
        nbytes += len(event.pooled)
    if isinstance(event, (Token, Echo)) and event.logprobs:
        nbytes += _EVENT_BYTES * len(event.logprobs) * (1 + len(event.logprobs[-1].top_tokens))
    return nbytes
