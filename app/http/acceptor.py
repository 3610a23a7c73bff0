"""Accepts connections, and pauses while the process has no file descriptor for one.

asyncio's own server would log a traceback and set a timer for each place in the backlog, at every
try.
"""

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

BACKLOG = 4096
_PAUSE_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 60


class Acceptor:
    def __init__(
        self, listening: socket.socket, connect: Callable[[socket.socket], Awaitable[object]]
    ) -> None:
        self._socket = listening
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf
        listening.setblocking(False)
        listening.listen(BACKLOG)
        self._resume()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        for _ in range(BACKLOG):
            try:
                connection, _address = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._pause_for(error)
                return
            self._handshakes.add(task := self._loop.create_task(self._open(connection)))
            task.add_done_callback(self._handshakes.discard)

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left, or failed its TLS handshake.
            await self._connect(connection)

    def _pause_for(self, error: OSError) -> None:
        self._loop.remove_reader(self._socket)
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)
        if self._loop.time() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = self._loop.time()
            log.warning("New connections must wait: %s", error.strerror)
