"""Sends a reply, whole or as a stream. A large one is rendered on a thread and sent in pieces."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial

from aiohttp import web

from app.http import sse
from app.http.offload import INLINE_BYTES, rendering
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
        async with aclosing(self._weighed(batches)) as weighed:
            async for events, nbytes in weighed:
                await rendering(self._http, nbytes, partial(self._reply.collect, events))
        return await sized_response(self._http, self._nbytes, self._reply.whole)

    async def stream(self, batches: _Batches, keep_alive_seconds: float) -> web.StreamResponse:
        async with aclosing(self._frames(batches)) as frames:
            return await sse.stream(self._http, frames, self._failure, keep_alive_seconds)

    async def _frames(self, batches: _Batches) -> AsyncGenerator[list[Fragment], None]:
        async with aclosing(self._weighed(batches)) as weighed:
            async for events, nbytes in weighed:
                yield await self._framed(nbytes, partial(self._reply.chunks, events))
        yield await self._framed(0, self._reply.last_chunks)

    async def _failure(self, error: Json) -> list[Fragment]:
        nbytes = self._nbytes if self._reply.repeats else 0
        return await self._framed(nbytes, partial(self._reply.failure, error))

    async def _framed(self, nbytes: int, render: Callable[[], Iterable[Chunk]]) -> list[Fragment]:
        if nbytes <= INLINE_BYTES:
            frames = b"".join(map(sse.frame, render()))
            return [frames] if frames else []
        return await rendering(self._http, nbytes, lambda: as_pieces(sse.long_frames(render())))

    async def _weighed(self, batches: _Batches) -> AsyncGenerator[tuple[list[Event], int], None]:
        """Yields each batch with the work that it brings. A failure is raised in its place."""
        async for batch in batches:
            events: list[Event] = []
            nbytes, is_edge, failed = 0, False, None
            for event in batch:
                if isinstance(event, Failed):
                    failed = event
                    break
                events.append(event)
                nbytes += _weight(event)
                is_edge |= isinstance(event, (Started, Finished))
            self._nbytes += nbytes
            yield events, self._nbytes if is_edge and self._reply.repeats else nbytes
            if failed:
                raise failed.error()
            if self._reply.is_cut:
                return


def _weight(event: Event) -> int:
    nbytes = _EVENT_BYTES
    if isinstance(event, Echo):
        nbytes += len(event.text)
    if isinstance(event, Finished):
        nbytes += len(event.pooled)
    if isinstance(event, (Token, Echo)) and event.logprobs:
        nbytes += _EVENT_BYTES * len(event.logprobs) * (1 + len(event.logprobs[-1].likeliest))
    return nbytes
