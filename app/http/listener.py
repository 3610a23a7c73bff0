"""The server's socket, and TLS on it."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from functools import partial

from aiohttp import web

from app.config.settings import Settings
from app.http.acceptor import Acceptor
from app.http.protocol import HttpProtocol
from llm.errors import LoadError

log = logging.getLogger(__name__)

# The system would otherwise queue megabytes for a client that does not read.
_MOST_UNSENT_BYTES = 128 << 10
# How long the last replies may take to be sent, once no request is open.
_FLUSH_SECONDS = 2


class Listener:
    """Binds the port before any model loads, so that a busy port is reported at once."""

    def __init__(self, settings: Settings, tls: ssl.SSLContext | None) -> None:
        self._settings = settings
        self._tls = tls
        with self._naming_the_address():
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(protocol, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
            self._socket.bind(address)
        self.is_loopback = ipaddress.ip_address(address[0]).is_loopback

    @contextlib.asynccontextmanager
    async def serving(self, app: web.Application) -> AsyncIterator[tuple[str, web.Server]]:
        """Serves the API inside the block. Yields its URL and aiohttp's server."""
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # A client that leaves must give its slot back.
            shutdown_timeout=_FLUSH_SECONDS / 2,  # aiohttp waits twice.
        )
        await runner.setup()
        assert runner.server
        handshake = self._settings.client_timeout_seconds if self._tls else None
        connect = partial(
            asyncio.get_running_loop().connect_accepted_socket,
            partial(HttpProtocol, runner.server, self._settings.keep_alive_seconds),
            ssl=self._tls,
            ssl_handshake_timeout=handshake,
        )
        with self._naming_the_address():
            listening = Acceptor(self._socket, connect)
        host, port = self._socket.getsockname()[:2]
        try:
            scheme = "https" if self._tls else "http"
            yield f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}", runner.server
        finally:
            listening.close()
            await runner.cleanup()

    @contextlib.contextmanager
    def _naming_the_address(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            address = f"{self._settings.host}:{self._settings.port}"
            reason = getattr(error, "strerror", None) or error
            raise LoadError(f"cannot listen on {address}: {reason}") from error
