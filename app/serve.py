"""`hotslot serve`: claims the port, loads the models, and serves until told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys

from app.listener import Listener
from app.state import Configuration, ServerState
from llm.errors import LoadError

log = logging.getLogger(__name__)

# After an engine's end, so that a load balancer sees the 503 before the port closes.
_UNHEALTHY_SECONDS = 3


def serve(configuration: Configuration) -> None:
    listener = Listener(configuration.first.settings)
    if not (listener.is_loopback or configuration.first.keys):
        log.warning("There is no API key, and the port is open to other machines")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The files are watched once the models serve.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from pool.catalog import Catalog  # Imports torch, which takes seconds.

    # A full collection of the libraries' objects would stall every stream.
    gc.freeze()
    # The engine needs the GIL back after each C call, even while a template renders.
    sys.setswitchinterval(0.001)
    asyncio.run(_run(listener, ServerState(Catalog(), configuration)))


async def _run(listener: Listener, state: ServerState) -> None:
    await state.load()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    reloads: set[asyncio.Task[object]] = {asyncio.create_task(state.watch_files())}

    def reload() -> None:
        reloads.add(task := asyncio.create_task(state.reload()))
        task.add_done_callback(reloads.discard)

    loop.add_signal_handler(signal.SIGHUP, reload)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    async with listener.serving(state) as url:
        log.info("Serving %s on %s", ", ".join(state.catalog.models), url)
        while state.is_alive and not await _happens(stop, within=0.5):
            pass
        for task in reloads:
            task.cancel()
        has_failed = await _drain(state, stop)
    if has_failed:
        raise LoadError("an engine died or hung; the log above has the cause")


async def _drain(state: ServerState, stop: asyncio.Event) -> bool:
    """Whether an engine has failed. Another signal cuts the grace time short."""
    state.is_draining = True
    grace = state.settings.shutdown_grace_seconds
    log.info("Shutting down. Open requests have %d seconds to finish", grace)
    stop.clear()
    ends = [asyncio.create_task(state.catalog.drained()), asyncio.create_task(stop.wait())]
    await asyncio.wait(ends, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
    has_failed = not state.is_alive
    await state.catalog.close()
    if has_failed:
        await _happens(stop, within=_UNHEALTHY_SECONDS)
    return has_failed


async def _happens(event: asyncio.Event, within: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), within)
    return event.is_set()
