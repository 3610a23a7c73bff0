"""The served models by name, and how they are added, reloaded and retired."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from llm.errors import LoadError, first_line
from llm.memory.ledger import Ledger
from pool.load_plan import LoadPlan
from pool.local_model import LocalModel
from pool.named_model import NamedModel, Standby
from pool.retirement import POLL_SECONDS, Retirement
from pool.settings import ModelSettings, own_names
from pool.source import naming, source_of

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Catalog:
    def __init__(self) -> None:
        self.models: dict[str, NamedModel] = {}
        self.own_names: dict[str, str] = {}
        self._ledger = Ledger()
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loading = asyncio.Lock()
        self._retirement = Retirement(self._ledger, self._loader, self._loading)
        self._has_failed = self._is_closed = False
        self.is_draining = False

    @property
    def has_failed(self) -> bool:
        """For good, once any engine has: a hung one keeps its device from all the others."""
        self._has_failed |= any(local.has_failed for local in self._all())
        return self._has_failed or self._retirement.has_failed

    @property
    def retiring(self) -> int:
        return self._retirement.count

    @property
    def has_hung(self) -> bool:
        return any(local.has_hung for local in self._all())

    @property
    def open_requests(self) -> int:
        waiting = sum(standby.waiting for standby in self._standbys().values())
        return waiting + sum(local.open_requests for local in self._all())

    async def apply(self, wanted: Mapping[str, ModelSettings]) -> bool:
        """Whether anything changed. If a model cannot load, nothing does. One call at a time."""
        self._refuse_if_shutting_down()
        sources = {name: source_of(settings) for name, settings in wanted.items()}
        kept = {
            name for name, model in self.models.items() if model.keeps_base_for(sources.get(name))
        }
        retuned = {name for name in kept if self.models[name].local.settings != wanted[name]}
        for name in retuned:
            with naming(name, wanted):
                self.models[name].local.pool_size_for(wanted[name])  # May refuse.
        readapted = [name for name in kept if self.models[name].source != sources[name]]
        adapters = {name: await self._load_adapters(name, wanted) for name in readapted}
        loaded = await self._load(wanted, kept)

        # Nothing below waits, so no request sees half of the change.
        gone = self.models.keys() - wanted.keys()
        for name in gone:
            log.info("Retiring %s", name)
            if isinstance(bearer := self.models.pop(name).bearer, LocalModel):
                self._retirement.add(bearer)
        for name in retuned - loaded.keys():
            self.models[name].local.retune(wanted[name])
            log.info("Graph queue of %s: %s", name, self.models[name].local.queue.size)
        for name, use in adapters.items():
            use()
            self.models[name].source = sources[name]
            self._ledger.fit_caches(self.models[name].local.device)
        for name, local in loaded.items():
            await local.__aenter__()
            if named := self.models.get(name):
                if isinstance(named.bearer, LocalModel):
                    self._retirement.add(named.bearer)
                named.pass_to(local)
                named.source = sources[name]
            else:
                self.models[name] = NamedModel(local, sources[name])
        self.own_names = own_names(wanted)
        return bool(gone or retuned or adapters or loaded)

    async def free_memory(self) -> None:
        await self._retirement.free_memory()

    async def close(self) -> None:
        """Fails the requests that are still open."""
        self._is_closed = True
        for standby in self._standbys().values():
            standby.refuse("The server is shutting down.")
        await asyncio.gather(*(local.__aexit__() for local in self._all()))

    def _all(self) -> list[LocalModel]:
        return [*self._running().values(), *self._retirement.models]

    def _running(self) -> dict[str, LocalModel]:
        return {n: x.bearer for n, x in self.models.items() if isinstance(x.bearer, LocalModel)}

    def _standbys(self) -> dict[str, Standby]:
        return {n: x.bearer for n, x in self.models.items() if isinstance(x.bearer, Standby)}

    async def _load(
        self, wanted: Mapping[str, ModelSettings], kept: Collection[str]
    ) -> dict[str, LocalModel]:
        """Loads the models that are not kept, and any whose cache on a card must change size."""
        plan, is_reload = LoadPlan(wanted, self._ledger), bool(self.models)
        names = [name for name in wanted if name not in kept]
        leaving = [model.local.account for name, model in self.models.items() if name not in kept]
        try:
            with self._ledger.replacing(leaving):
                await self._on_loader(lambda: plan.prepare(names, self._running()))
                if plan.swapped_cards:
                    await self._vacate(plan.swapped_cards, wanted)
                loaded = await self._on_loader(partial(plan.load, is_reload))
        except Exception:
            await asyncio.to_thread(plan.give_up)
            if self._standbys() and not self._is_closed:
                await self._bring_back(plan)
            raise
        # At a shutdown, the requests that a swap has kept waiting still have their time of grace.
        if self._is_closed or not plan.swapped_cards:
            self._refuse_if_shutting_down()
        return loaded

    def _refuse_if_shutting_down(self) -> None:
        if self.is_draining or self.has_failed or self._is_closed:
            raise LoadError("the server is shutting down")

    async def _on_loader(self, work: Callable[[], Result]) -> Result:
        def work_or_let_go() -> Result:
            try:
                return work()
            except LoadError as error:
                cause = str(error)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                raise
            # The error's frames hold the weights, which are slow to free: not on the event loop.
            raise LoadError(cause)

        async with self._loading:
            return await asyncio.wrap_future(self._loader.submit(work_or_let_go))

    async def _vacate(self, cards: Collection[str], wanted: Mapping[str, ModelSettings]) -> None:
        """Takes the leaving models off these cards, once their running requests have ended."""
        old = {
            name: local
            for name, local in self._running().items()
            if local.device.kind in cards and local.account.is_leaving
        }
        log.info("The card has no room for both old and new models, so requests wait for a swap")
        for name in old:
            self._stand_by(name, wanted)
        try:
            limits = [wanted.get(name, old[name].settings).max_wait_seconds for name in old]
            limits = limits or [each.max_wait_seconds for each in wanted.values()]
            await self._drain(cards, min(filter(None, limits), default=None))
        except LoadError:
            for name in old:
                self._retirement.models.remove(old[name])
                old[name].queue.take_line_back()
                self.models[name].pass_to(old[name])
            raise
        while old:
            name = next(iter(old))
            self._standbys()[name].let_go_of_the_model()
            self._retirement.add(old.pop(name))
        await self._retirement.wait_until_freed(cards)
        if self._is_closed:  # Otherwise the line needs a model, even during a shutdown.
            self._refuse_if_shutting_down()

    def _stand_by(self, name: str, wanted: Mapping[str, ModelSettings]) -> None:
        named = self.models[name]
        self._retirement.models.add(local := named.local)
        standby = Standby(local.settings, local.stats)
        if name in wanted:
            named.pass_to(standby)
        else:  # No model will bear its name, so its own line must drain too.
            standby.refuse("The model is being removed.")
            named.bearer = standby

    async def _drain(self, cards: Collection[str], seconds: int | None) -> None:
        try:
            async with asyncio.timeout(seconds):
                while not self._retirement.are_idle_on(cards):
                    self._refuse_if_shutting_down()
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise LoadError(
                "the old models must leave the card first, but their requests did not end within "
                f"max-wait-seconds ({seconds}); reload again, or raise that limit"
            ) from None
        self._refuse_if_shutting_down()

    async def _bring_back(self, plan: LoadPlan) -> None:
        """After a swap that failed. If this fails too, the server must be restarted."""
        log.info("The swap has failed, so the old models are loading again")
        await self.free_memory()
        restored: dict[str, LocalModel] = {}
        try:
            restored = await self._on_loader(plan.bring_back)
        except Exception as error:
            log.error("The old models cannot be brought back: %s", first_line(error))
        for name, standby in self._standbys().items():
            if name in restored and not self._is_closed:
                self.models[name].pass_to(await restored[name].__aenter__())
            else:
                self._has_failed |= name not in restored
                standby.refuse("The server is shutting down.")

    async def _load_adapters(
        self, name: str, wanted: Mapping[str, ModelSettings]
    ) -> Callable[[], None]:
        load = self.models[name].local.load_adapters
        log.info("Loading the adapters of %s", name)
        with naming(name, wanted):
            return await asyncio.wrap_future(self._loader.submit(load, wanted[name]))
