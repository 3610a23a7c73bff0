"""Carries frames from replicas to a frontend over TCP. One message holds all of a step's.

A Ray message takes a millisecond or more from cores that the kernels need, and this takes a
few dozen microseconds. Only credits go the other way, each as the id of its request.
"""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import msgspec

from llm.frontend.events import Event
from pool.cluster.frames import EVENTS_A_CREDIT, LOST, End, Frame, RequestQueue

_MESSAGE = msgspec.msgpack.Decoder(list[tuple[int, Frame]])
_SIZE_BYTES = _ID_BYTES = 8
# A frontend holds at most this many credits' worth of unread events for a request.
_CREDITS = 4
_CONNECT_SECONDS = 10
# An empty message says that a replica lives. Ray is slow to notice one that is frozen or cut off.
_HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 20


class Frontend(NamedTuple):
    """Where replicas connect to send a frontend its events."""

    host: str
    port: int
    secret: bytes  # A sender must write this first.


class EventReceiver:
    """Accepts replicas' connections, and puts each frame in its request's queue."""

    def __init__(self, host: str) -> None:
        listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        self.frontend = Frontend(
            host=host, port=listener.getsockname()[1], secret=secrets.token_bytes()
        )
        self.is_closed = False
        self._queues: dict[int, RequestQueue] = {}
        self._request_ids = count()
        self._server = asyncio.create_task(asyncio.start_server(self._receive, sock=listener))

    @contextmanager
    def open_queue(self) -> Iterator[tuple[int, RequestQueue]]:
        """Yields a new request's id and queue. Frames that come after the block are dropped."""
        request_id = next(self._request_ids)
        self._queues[request_id] = RequestQueue()
        try:
            yield request_id, self._queues[request_id]
        finally:
            del self._queues[request_id]

    async def close(self) -> None:
        self.is_closed = True
        for queue in self._queues.values():
            queue.put(End("unavailable", "The server is shutting down."))
        (await self._server).close()

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 would log a cancellation at exit as an error.
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            async with asyncio.timeout(SILENCE_SECONDS) as silence:
                secret = await reader.readexactly(len(self.frontend.secret))
                while secrets.compare_digest(secret, self.frontend.secret):
                    if size := int.from_bytes(await reader.readexactly(_SIZE_BYTES)):
                        self._deliver(await reader.readexactly(size), writer)
                    else:
                        silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        for queue in self._queues.values():
            if queue.connection is writer:
                queue.put(LOST)

    def _deliver(self, message: bytes, connection: asyncio.StreamWriter) -> None:
        for request_id, frame in _MESSAGE.decode(message):
            if queue := self._queues.get(request_id):
                if not queue.connection:
                    queue.connection = connection
                    queue.return_credit = partial(_return_credit, connection, request_id)
                queue.put(frame)


def _return_credit(connection: asyncio.StreamWriter, request_id: int) -> None:
    if not connection.is_closing():
        connection.write(request_id.to_bytes(_ID_BYTES))


class EventSender:
    """Sends a replica's frames to one frontend. It never reconnects, which could lose some."""

    def __init__(self, frontend: Frontend) -> None:
        self.fault = ""
        self.has_tried = asyncio.Event()
        self._frames: list[tuple[int, Frame]] = []
        self._credits: dict[int, asyncio.Semaphore] = {}  # By request.
        self._writer: asyncio.StreamWriter | None = None
        self._connection = asyncio.create_task(self._stay_connected(frontend))

    def send(self, request_id: int, frame: Frame) -> None:
        if not self._frames:
            asyncio.get_running_loop().call_soon(self._flush)
        self._frames.append((request_id, frame))

    async def send_events(self, request_id: int, batches: AsyncIterable[list[Event]]) -> None:
        """Sends a request's events no faster than the frontend reads them. Stops at a fault."""
        credits = self._credits[request_id] = asyncio.Semaphore(_CREDITS)
        paid = 0  # Events that the last credit still covers.
        try:
            async for events in batches:
                start = 0
                while start < len(events) and not self.fault:
                    if not paid:
                        await credits.acquire()
                        paid = EVENTS_A_CREDIT
                    self.send(request_id, piece := events[start : start + paid])
                    start, paid = start + len(piece), paid - len(piece)
                if self.fault:
                    return
        finally:
            del self._credits[request_id]

    def _flush(self) -> None:
        if self._writer and self._frames and not self._writer.is_closing():
            message, self._frames = msgspec.msgpack.encode(self._frames), []
            self._writer.write(len(message).to_bytes(_SIZE_BYTES) + message)

    async def _stay_connected(self, frontend: Frontend) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                reader, self._writer = await asyncio.open_connection(frontend.host, frontend.port)
            with closing(self._writer):
                self._writer.write(frontend.secret)
                self._flush()
                self.has_tried.set()
                heartbeat = asyncio.create_task(_beat(self._writer))
                try:
                    await self._receive_credits(reader)
                finally:
                    heartbeat.cancel()
        except EOFError:
            self.fault = "the connection was closed"
        except OSError as error:
            self.fault = str(error) or "connecting timed out"
        self.has_tried.set()
        for credits in self._credits.values():
            credits.release()  # So that a request that waits for one sees the fault.

    async def _receive_credits(self, reader: asyncio.StreamReader) -> None:
        while True:
            request_id = int.from_bytes(await reader.readexactly(_ID_BYTES))
            if credits := self._credits.get(request_id):
                credits.release()


async def _beat(writer: asyncio.StreamWriter) -> None:
    while True:
        writer.write(bytes(_SIZE_BYTES))
        await asyncio.sleep(_HEARTBEAT_SECONDS)
