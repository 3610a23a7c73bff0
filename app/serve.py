"""`hotslot serve`: claims the port, loads the model, and serves until told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator

from aiohttp import web

from app.config.settings import Settings
from app.http.routes import build_app
from llm.errors import LoadError
from pool.service import ModelService

log = logging.getLogger(__name__)

BACKLOG = 2048
# Above the 90 seconds for which proxies keep an idle connection.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_GRACE_SECONDS = 5


def serve(settings: Settings) -> None:
    # Claimed first, so that a busy port is known before a long download.
    with bind(settings) as listener:
        log.info("Loading %s", settings.model)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from pool.local_model import LocalModel  # Imports torch, which takes seconds.

        model = LocalModel.load(settings)
        # A full collection of the libraries' objects would stall every stream.
        gc.freeze()
        # The engine needs the GIL back after each C call, even while a template renders.
        sys.setswitchinterval(0.001)

        async def run() -> None:
            async with model, listening(listener, settings, model) as url:
                log.info("Serving %s on %s", settings.served_model_name or settings.model, url)
                await _until_stopped(model)

        asyncio.run(run())


def bind(settings: Settings) -> socket.socket:
    with _naming_the_address(settings):
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


@contextlib.asynccontextmanager
async def listening(
    listener: socket.socket, settings: Settings, model: ModelService
) -> AsyncIterator[str]:
    """Serves the API inside the block. Yields its URL."""
    runner = web.AppRunner(
        build_app(model, settings),
        handler_cancellation=True,  # A client that leaves must give its slot back.
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        shutdown_timeout=SHUTDOWN_GRACE_SECONDS / 2,  # aiohttp waits twice.
        access_log=None,
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        with _naming_the_address(settings):
            await site.start()
        yield site.name
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def _naming_the_address(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LoadError(f"cannot listen on {settings.host}:{settings.port}: {reason}") from error


async def _until_stopped(model: ModelService) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    while not stop.is_set():
        if not model.stats().engine.alive:
            raise LoadError("the engine died; the log above has the cause")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 1)
    log.info("Shutting down")
