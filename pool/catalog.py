"""The served models by name, and how they are added, reloaded and retired."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

from llm.errors import LoadError
from llm.frontend.events import Event
from llm.frontend.request import Request
from llm.hardware import return_freed_memory
from llm.memory.ledger import Ledger
from pool.graph_queue import MovedError
from pool.local_model import LocalModel
from pool.service import Stats
from pool.settings import ModelSettings, own_names
from pool.source import Source, naming, source_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class NamedModel:
    """Whichever model bears one name now. A request that waits follows the name."""

    def __init__(self, local: LocalModel, source: Source) -> None:
        self.local = local
        self.source = source

    def keeps_base_for(self, source: Source | None) -> bool:
        """Whether it can go on serving, at most with other adapters."""
        if source and self.local.swaps_adapters:
            return source.base == self.source.base
        return source == self.source

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        arrived, waiting_since = time.monotonic(), None
        while True:
            with suppress(MovedError):
                async with aclosing(self.local.generate(request, waiting_since)) as batches:
                    async for events in batches:
                        yield events
                return
            waiting_since = arrived

    def stats(self) -> Stats:
        return self.local.stats()


class Catalog:
    def __init__(self) -> None:
        self.models: dict[str, NamedModel] = {}
        self.own_names: dict[str, str] = {}
        self._retiring: set[LocalModel] = set()
        self._retirements: set[asyncio.Task[None]] = set()
        self._loader = ThreadPoolExecutor(1, "loader")
        # One thread, since a garbage collection does nothing while another is running.
        self._collector = ThreadPoolExecutor(1, "collector")
        self._ledger = Ledger()
        self._has_failed = False
        self.is_draining = False

    @property
    def has_failed(self) -> bool:
        """For good, once any engine has: a hung one keeps its device from all the others."""
        self._has_failed |= any(local.has_failed for local in self._all())
        return self._has_failed

    @property
    def retiring(self) -> int:
        return len(self._retirements)

    @property
    def has_hung(self) -> bool:
        return any(local.has_hung for local in self._all())

    @property
    def open_requests(self) -> int:
        return sum(local.open_requests for local in self._all())

    async def apply(self, wanted: Mapping[str, ModelSettings]) -> bool:
        """Whether anything changed. If a model cannot load, nothing does. One call at a time."""
        sources = {name: source_of(settings) for name, settings in wanted.items()}
        kept = {
            name for name, model in self.models.items() if model.keeps_base_for(sources.get(name))
        }
        retuned = [name for name in kept if self.models[name].local.settings != wanted[name]]
        for name in retuned:
            with naming(name, wanted):
                self.models[name].local.pool_size_for(wanted[name])  # May refuse.
        readapted = [name for name in kept if self.models[name].source != sources[name]]
        swaps = {name: await self._load_adapters(name, wanted) for name in readapted}
        leaving = [model.local.account for name, model in self.models.items() if name not in kept]
        with self._ledger.replacing(leaving):
            loaded = await self._load([name for name in wanted if name not in kept], wanted)
        if self.is_draining or self.has_failed:
            raise LoadError("the server is shutting down")

        # Nothing below waits, so no request sees half of the change.
        gone = self.models.keys() - wanted.keys()
        for name in gone:
            log.info("Retiring %s", name)
            self._retire(self.models.pop(name).local)
        for name in retuned:
            self.models[name].local.retune(wanted[name])
            log.info("Graph queue of %s: %s", name, self.models[name].local.queue.size)
        for name, swap in swaps.items():
            swap()
            self.models[name].source = sources[name]
            self._ledger.fit_caches(self.models[name].local.device)
        for name, local in loaded.items():
            await local.__aenter__()
            if named := self.models.get(name):
                named.local.queue.move_line()
                self._retire(named.local)
                named.local, named.source = local, sources[name]
            else:
                self.models[name] = NamedModel(local, sources[name])
        self.own_names = own_names(wanted)
        return bool(gone or retuned or swaps or loaded)

    async def close(self) -> None:
        """Fails the requests that are still open."""
        await asyncio.gather(*(local.__aexit__() for local in self._all()))

    def _all(self) -> list[LocalModel]:
        return [*(named.local for named in self.models.values()), *self._retiring]

    async def _load(
        self, names: list[str], wanted: Mapping[str, ModelSettings]
    ) -> dict[str, LocalModel]:
        is_reload = bool(self.models)

        def load_or_let_go() -> dict[str, LocalModel]:
            try:
                return self._load_together(names, wanted, is_reload)
            except LoadError as error:
                cause = str(error)
            # The error's frames hold the weights, which are slow to free: not on the event loop.
            raise LoadError(cause)

        return await asyncio.get_running_loop().run_in_executor(self._loader, load_or_let_go)

    def _load_together(
        self, names: list[str], wanted: Mapping[str, ModelSettings], is_reload: bool
    ) -> dict[str, LocalModel]:
        """All have their memory set aside before any loads, so that none takes another's."""
        loads, loaded = {}, {}
        for name in names:
            model = wanted[name].model
            log.info("Loading %s", name if name == model else f"{name} from {model}")
            with naming(name, wanted):
                loads[name] = LocalModel.reserve(wanted[name], self._ledger)
        for name, load in loads.items():
            with naming(name, wanted):
                loaded[name] = load()
                try:
                    loaded[name].try_generating()
                except LoadError as error:
                    if is_reload:
                        raise
                    log.warning("Requests to %s are likely to fail: %s", name, error)
        return loaded

    async def _load_adapters(
        self, name: str, wanted: Mapping[str, ModelSettings]
    ) -> Callable[[], None]:
        load = self.models[name].local.load_adapters
        log.info("Loading the adapters of %s", name)
        with naming(name, wanted):
            return await asyncio.wrap_future(self._loader.submit(load, wanted[name]))

    def _retire(self, local: LocalModel) -> None:
        async def retire(local: LocalModel) -> None:
            while not local.is_idle:
                await asyncio.sleep(_POLL_SECONDS)
            await local.__aexit__()
            self._has_failed |= local.has_failed
            self._retiring.remove(local)
            device, account, last_reference = local.device, local.account, [local]
            del local
            await asyncio.sleep(_POLL_SECONDS)  # For its last handlers and threads to let go.
            self._ledger.close(account)
            await asyncio.to_thread(last_reference.clear)  # Unmapping large weights takes seconds.
            await self.free_memory()
            await asyncio.to_thread(device.release_unused_memory)
            self._loader.submit(self._ledger.regrow_caches)

        self._retiring.add(local)
        task = asyncio.create_task(retire(local))
        self._retirements.add(task)
        task.add_done_callback(self._retirements.remove)

    async def free_memory(self) -> None:
        """That of models which nothing uses any more."""
        await asyncio.get_running_loop().run_in_executor(self._collector, gc.collect)
        await asyncio.to_thread(return_freed_memory)
