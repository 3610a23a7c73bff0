"""Opens the server that a batch runs on: a running one, or one inside this process."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

from app.catalogs import open_catalog
from app.cli.api_client import api_root, connect
from app.cli.batch.sender import Target
from app.config.live import LiveConfig
from app.http import record
from app.http.connections import Connections
from app.http.protocol import HttpProtocol
from app.http.routes import build_app
from app.state import ServerState
from llm.errors import LoadError
from pool.process import prepare_process

REMOTE_CONCURRENCY = 256  # The largest batch that a server has by default.
_OWN_URL = "http://hotslot"
_KEEP_ALIVE_PROBE_SECONDS = 30


@asynccontextmanager
async def running_server(url: str, api_key: str | None) -> AsyncIterator[Target]:
    root = api_root(url)
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket)
    async with connector, connect(root, api_key, connector) as http:
        # A line's path brings its own version.
        yield Target(
            http=http, base_url=re.sub(r"/v\d+$", "", root), concurrency=REMOTE_CONCURRENCY
        )


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A reply has no time limit, so TCP's probes must notice a machine that has gone."""
    family, kind, protocol, _, _ = address
    probing = socket.socket(family, kind, protocol)
    probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        probing.setsockopt(socket.IPPROTO_TCP, option, _KEEP_ALIVE_PROBE_SECONDS)
    return probing


@asynccontextmanager
async def own_server(config: LiveConfig) -> AsyncIterator[Target]:
    """Loads the models behind the routes of `hotslot serve`, but listens nowhere."""
    if config.first.has_replicas:  # Ray has ports and processes of its own.
        raise LoadError("for replicas, start hotslot serve and give its address as --url")
    config.requires_key = False  # Only this process can call.
    record.log.setLevel(logging.WARNING)  # The output file has a line for each request.
    async with AsyncExitStack() as stack:
        catalog = stack.enter_context(open_catalog(config.first))
        prepare_process()
        state = ServerState(catalog, config)
        await state.apply()
        stack.push_async_callback(catalog.close)
        connections = Connections(lambda: state.settings.client_timeout_seconds)
        runner = web.AppRunner(build_app(state, connections), handler_cancellation=True)
        await runner.setup()
        assert runner.server
        stack.push_async_callback(runner.cleanup)
        stack.callback(asyncio.create_task(connections.watch(runner.server)).cancel)
        accept = partial(HttpProtocol, runner.server, state.settings.keep_alive_seconds)
        http = await stack.enter_async_context(connect(_OWN_URL, None, _PairConnector(accept)))
        slots = sum(model.stats().pool.slots for model in catalog.models.values())
        yield Target(
            http=http,
            base_url=_OWN_URL,
            concurrency=2 * slots,  # So that a tokenized request waits for each slot that frees.
            is_lost=lambda: catalog.has_failed,
        )


class _PairConnector(aiohttp.BaseConnector):
    """Reaches a server in this process through socket pairs, which have no address."""

    def __init__(self, accept: Callable[[], asyncio.Protocol]) -> None:
        super().__init__(limit=0)
        self._accept = accept

    async def _create_connection(self, *_: object, **__: object) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        server_end, client_end = socket.socketpair()
        await loop.connect_accepted_socket(self._accept, server_end)
        connection = await loop.create_connection(partial(ResponseHandler, loop), sock=client_end)
        return connection[1]
