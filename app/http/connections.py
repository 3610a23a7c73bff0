"""Drops clients that say nothing, or that stop reading."""

import asyncio
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

MAX_CONNECTIONS = 16384
_SPARE_FILES = 256


@dataclass
class _Connection:
    transport: asyncio.Transport
    moved_at: float
    has_asked: bool = False
    is_busy: bool = False
    unsent: int = 0


class Connections:
    def __init__(self, timeout_seconds: Callable[[], int]) -> None:
        self._timeout_seconds = timeout_seconds
        self._known: dict[web.RequestHandler, _Connection] = {}

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (connection := self._connection(request.protocol)):
            return await handler(request)
        connection.has_asked = connection.is_busy = True
        try:
            return await handler(request)
        finally:
            connection.is_busy, connection.moved_at = False, time.monotonic()

    async def settled(self) -> None:
        """Returns once no request is open and every reply has left."""
        while any(
            protocol.transport and (each.is_busy or each.transport.get_write_buffer_size())
            for protocol, each in self._known.items()
        ):
            await asyncio.sleep(0.05)

    async def watch(self, server: web.Server) -> None:
        most = min(MAX_CONNECTIONS, _raise_file_limit() - _SPARE_FILES)
        while True:
            await asyncio.sleep(0.5)
            live = (protocol for protocol in server.connections if protocol.transport)
            self._known = {p: found for p in live if (found := self._connection(p))}
            connections = self._known.values()
            now, timeout = time.monotonic(), self._timeout_seconds()
            for each in connections:
                unsent = each.transport.get_write_buffer_size()
                if unsent != each.unsent:
                    each.unsent, each.moved_at = unsent, now
                elif (unsent or not each.has_asked) and now - each.moved_at > timeout:
                    each.transport.abort()
            if (excess := len(connections) - most) > 0:
                idle = (each for each in connections if not (each.is_busy or each.unsent))
                for each in sorted(idle, key=lambda each: each.moved_at)[:excess]:
                    each.transport.abort()

    def _connection(self, protocol: web.RequestHandler) -> _Connection | None:
        if protocol not in self._known and protocol.transport:
            self._known[protocol] = _Connection(protocol.transport, time.monotonic())
        return self._known.get(protocol)


def _raise_file_limit() -> int:
    """Many systems start a process with room for 1,024 files, and let it ask for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, MAX_CONNECTIONS + 4096))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
