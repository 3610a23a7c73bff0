"""`hotslot serve`: claims the port, loads the models, and serves until told to stop."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator

from app.catalogs import open_catalog
from app.cli.exiting import exit_now
from app.config.live import LiveConfig
from app.http.connections import Connections
from app.http.listener import Listener
from app.http.record import Trace
from app.http.routes import build_app
from app.state import ServerState
from app.summary import describe_server
from llm.errors import LoadError
from pool.process import prepare_process

log = logging.getLogger(__name__)

# The port stays open this long after an engine fails, so that a load balancer sees the 503.
_UNHEALTHY_SECONDS = 3


def serve(config: LiveConfig) -> None:
    listener = Listener(config.first.settings, config.tls)
    if not (listener.is_loopback or config.keys):
        log.warning("There is no API key, and the port is open to other machines")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The files are watched once the models serve.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))  # Until then there is nothing to drain.
    endpoint = config.first.settings.otlp_traces_endpoint
    with _tracing(endpoint) as trace, open_catalog(config.first) as catalog:
        prepare_process()
        asyncio.run(_run(listener, ServerState(catalog, config), trace))


@contextlib.contextmanager
def _tracing(endpoint: str | None) -> Iterator[Trace | None]:
    if not endpoint:
        yield None
        return
    try:
        from app.http.tracing import Tracer
    except ImportError as error:
        message = "otlp-traces-endpoint needs the otel extra: pip install '.[otel]' in a clone"
        raise LoadError(f"{message} ({error})") from error
    with contextlib.closing(Tracer(endpoint)) as tracer:
        yield tracer.trace


async def _run(listener: Listener, state: ServerState, trace: Trace | None) -> None:
    await _load(state)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    connections = Connections(lambda: state.settings.client_timeout_seconds)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    app = build_app(state, connections, trace)
    async with listener.serving(app) as (url, server), asyncio.TaskGroup() as group:

        async def watch_files() -> None:
            while True:
                await state.config.files.changed()
                state.reload()

        # If one of these fails, the group ends the server.
        tasks = list(map(group.create_task, [connections.watch(server), watch_files()]))
        loop.add_signal_handler(signal.SIGHUP, state.reload)
        models = {name: each.stats() for name, each in state.catalog.models.items()}
        describe_server(url, models, needs_key=bool(state.config.keys))
        while not (state.catalog.has_failed or await _happens(stop, within=0.5)):
            pass
        loop.add_signal_handler(signal.SIGHUP, lambda: None)
        await _drain(state, connections, stop)
        for task in tasks:
            task.cancel()
    if state.catalog.has_failed:
        raise LoadError("an engine died or hung; the log above has the cause")


async def _load(state: ServerState) -> None:
    """Loads the models, or exits on SIGTERM.

    A cluster's replicas are put back first. A local load runs on a thread that cannot be stopped.
    """
    loading = asyncio.create_task(state.apply())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, loading.cancel)
    await asyncio.wait([loading])
    if loading.cancelled():
        exit_now(0)
    loading.result()


async def _drain(state: ServerState, connections: Connections, stop: asyncio.Event) -> None:
    """Lets open requests finish. Another signal cuts the grace time short."""
    state.catalog.is_draining = True
    grace = state.settings.shutdown_grace_seconds
    log.info("Shutting down. Open requests have %d seconds to finish", grace)
    stop.clear()
    if state.catalog.has_hung:  # A hung engine holds the device, so no request can finish.
        await state.catalog.close()
    ends = [asyncio.create_task(connections.settled()), asyncio.create_task(stop.wait())]
    await asyncio.wait(ends, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
    if left := state.catalog.open_requests:
        log.warning("Cutting off %d open requests", left)
    await state.catalog.close()
    if state.catalog.has_failed:
        await _happens(stop, within=_UNHEALTHY_SECONDS)


async def _happens(event: asyncio.Event, within: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), within)
    return event.is_set()
