"""Carries letters from replicas to a front door over TCP, a whole step's in one message.

A Ray message takes a millisecond or more from cores that the kernels need, and this takes a
few dozen microseconds.
"""

import asyncio
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import NamedTuple

import msgspec

from pool.cluster.letters import LOST, End, Letter, Tray

_BAG = msgspec.msgpack.Decoder(list[tuple[int, Letter]])
_SIZE_BYTES = 8
_CONNECT_SECONDS = 10
# An empty message says that a replica lives. Ray is slow to notice one that is frozen or cut off.
_HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 20


class Door(NamedTuple):
    host: str
    port: int
    secret: bytes  # Opens each connection.


class Inbox:
    """The front door's end."""

    def __init__(self, host: str) -> None:
        listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        self.door = Door(host, listener.getsockname()[1], secrets.token_bytes())
        self.is_closed = False
        self._trays: dict[int, Tray] = {}
        self._numbers = count()
        self._server = asyncio.create_task(asyncio.start_server(self._collect, sock=listener))

    @contextmanager
    def address(self) -> Iterator[tuple[int, Tray]]:
        """Letters that come after the block are dropped."""
        number = next(self._numbers)
        self._trays[number] = Tray()
        try:
            yield number, self._trays[number]
        finally:
            del self._trays[number]

    async def close(self) -> None:
        self.is_closed = True
        for tray in self._trays.values():
            tray.put(End("unavailable", "The server is shutting down."))
        (await self._server).close()

    async def _collect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 would log a cancellation at exit as an error.
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            async with asyncio.timeout(SILENCE_SECONDS) as silence:
                secret = await reader.readexactly(len(self.door.secret))
                while secrets.compare_digest(secret, self.door.secret):
                    if size := int.from_bytes(await reader.readexactly(_SIZE_BYTES)):
                        self._deliver(await reader.readexactly(size), reader)
                    else:
                        silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        for tray in self._trays.values():
            if tray.sender is reader:
                tray.put(LOST)

    def _deliver(self, bag: bytes, sender: object) -> None:
        for number, letter in _BAG.decode(bag):
            if tray := self._trays.get(number):
                tray.sender = sender
                tray.put(letter)


class Outbox:
    """A replica's end, for one front door. It never reconnects, which could leave a gap."""

    def __init__(self, door: Door) -> None:
        self.fault = ""
        self.has_tried = asyncio.Event()
        self._letters: list[tuple[int, Letter]] = []
        self._writer: asyncio.StreamWriter | None = None
        self._connection = asyncio.create_task(self._stay_connected(door))

    def send(self, number: int, letter: Letter) -> None:
        if not self._letters:
            asyncio.get_running_loop().call_soon(self._post)
        self._letters.append((number, letter))

    def _post(self) -> None:
        if self._writer and self._letters and not self._writer.is_closing():
            bag, self._letters = msgspec.msgpack.encode(self._letters), []
            self._writer.write(len(bag).to_bytes(_SIZE_BYTES) + bag)

    async def _stay_connected(self, door: Door) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                reader, self._writer = await asyncio.open_connection(door.host, door.port)
            with closing(self._writer):
                self._writer.write(door.secret)
                self._post()
                self.has_tried.set()
                while not (reader.at_eof() or self._writer.is_closing()):
                    self._writer.write(bytes(_SIZE_BYTES))
                    await asyncio.sleep(_HEARTBEAT_SECONDS)
            self.fault = "the connection was closed"
        except OSError as error:
            self.fault = str(error) or "connecting timed out"
        self.has_tried.set()
