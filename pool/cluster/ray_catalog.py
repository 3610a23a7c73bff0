"""Holds the served models by name, when each is a set of replicas on Ray."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple

from msgspec.structs import replace

from llm.errors import LoadError
from pool.cluster.connection import Connection, needs_of
from pool.cluster.deployment import Deployer
from pool.cluster.event_channel import EventReceiver
from pool.cluster.plan import Plan, origin_of
from pool.cluster.registry import HOLD_SECONDS
from pool.cluster.remote_model import RemoteModel
from pool.settings import ModelSettings, own_names
from pool.source import naming

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# How long a reload waits for a cluster to grow. Later reloads wait behind it.
_ROOM_SECONDS = 300
_NO_ROOM = "No room yet for every replica of %s (%s). The cluster also serves %s"


class _Change(NamedTuple):
    model: RemoteModel
    deployer: Deployer
    plan: Plan


class RayCatalog:
    # Ray replaces a replica whose engine fails.
    has_failed = has_hung = False

    def __init__(self, connection: Connection) -> None:
        self.models: dict[str, RemoteModel] = {}
        self.own_names: dict[str, str] = {}
        self.is_draining = False
        self._connection = connection
        self._plans: dict[str, Plan] = {}
        self._receiver: EventReceiver | None = None
        self._retiring: dict[asyncio.Task[None], tuple[str, RemoteModel]] = {}

    @property
    def retiring(self) -> int:
        return len(self._retiring)

    @property
    def open_requests(self) -> int:
        models = [*self.models.values(), *(model for _, model in self._retiring.values())]
        return sum(model.open_requests for model in models)

    async def apply(self, wanted: Mapping[str, ModelSettings]) -> bool:
        """Serves `wanted`, or undoes it all if a model cannot load. Returns whether any changed."""
        names = own_names(wanted)
        # Only the frontend knows the aliases, so a new one replaces no replica.
        wanted = {name: replace(each, served_model_name=()) for name, each in wanted.items()}
        changed = await self._change_all(wanted)
        for name, (model, deployer, plan) in changed.items():
            model.settings, model.source = plan.placed, plan.version
            self.models[name], self._plans[name] = model, plan._replace(has_spare=False)
            await asyncio.to_thread(deployer.keep, self._plans[name])
        gone = self.models.keys() - wanted.keys()
        for name in gone:
            log.info("Retiring %s", name)
            del self._plans[name]
            self._retire(name, self.models.pop(name))
        is_renamed, self.own_names = names != self.own_names, names
        return bool(changed or gone or is_renamed)

    async def close(self) -> None:
        """Fails the requests that are still open."""
        for model in self.models.values():
            model.close()
        if self._receiver:
            await self._receiver.close()
        while self.open_requests:
            await asyncio.sleep(0.01)

    async def free_memory(self) -> None:
        """Does nothing, since a frontend holds no weights."""

    async def _change_all(self, wanted: Mapping[str, ModelSettings]) -> dict[str, _Change]:
        """No replica serves new settings until each changed model has loaded on one."""
        changed: dict[str, _Change] = {}
        most = sum(each.replica_range[1] for each in wanted.values())
        async with AsyncExitStack() as undo:
            async with AsyncExitStack() as holds:
                # New models first: if one fails, no served model has lost a replica for it.
                for name in sorted(wanted, key=self.models.__contains__):
                    is_served = name in self.models and self.models[name].aggregator.reports
                    if is_served and self._plans[name].origin == origin_of(wanted[name], most):
                        continue
                    with naming(name, wanted):
                        changed[name] = await self._deploy(name, wanted[name], most, undo, holds)
                        await self._until_serving(name, changed[name], or_held=True)
            for _, deployer, plan in changed.values():
                await asyncio.to_thread(deployer.release, plan)
            for name, change in changed.items():
                with naming(name, wanted):
                    await self._until_serving(name, change, or_held=False)
            undo.pop_all()
        return changed

    async def _deploy(
        self,
        name: str,
        settings: ModelSettings,
        most: int,
        undo: AsyncExitStack,
        holds: AsyncExitStack,
    ) -> _Change:
        self._receiver = self._receiver or EventReceiver(self._connection.host)
        while any(name == retired for retired, _ in self._retiring.values()):
            await asyncio.sleep(_POLL_SECONDS)
        deployer = Deployer(self._connection, name, self._plans.get(name))
        plan = await asyncio.to_thread(deployer.plan, settings, most)
        model = self.models.get(name)
        if not model or model.source != plan.version:
            log.info("Loading %s. The replicas' logs are in %s", name, self._connection.log_folder)
        if await asyncio.to_thread(deployer.replaces_replicas, plan):
            if settings.spare_wait_seconds:
                plan = plan._replace(has_spare=await self._finds_spare(name, deployer, plan))
            await asyncio.to_thread(deployer.hold, plan)
            holds.callback(asyncio.create_task(_keep_holding(deployer, plan)).cancel)
        undo.push_async_callback(asyncio.to_thread, deployer.roll_back, plan)
        handle = await asyncio.to_thread(deployer.deploy, plan)
        if not model:
            model = RemoteModel(name, handle, self._receiver, plan.placed, deployer.trouble)
            undo.callback(model.close)
        return _Change(model=model, deployer=deployer, plan=plan)

    async def _finds_spare(self, name: str, deployer: Deployer, plan: Plan) -> bool:
        """Gives the cluster time to make room for one more replica."""
        deadline = time.monotonic() + plan.placed.spare_wait_seconds
        log.info("Asking for room for a spare replica of %s (%s)", name, needs_of(plan.placed))
        with self._connection.asking_for_room(plan.placed) as has_come:
            while time.monotonic() < deadline:
                if asked := await asyncio.to_thread(deployer.asked_like, plan):
                    return asked.has_spare  # Another frontend has begun the same change.
                if await asyncio.to_thread(has_come):
                    return True
                await self._pause()
        log.warning("No room came for a spare replica of %s, so an old one stops first", name)
        return False

    async def _until_serving(self, name: str, change: _Change, or_held: bool) -> None:
        """Waits for all the wanted replicas, or for as many as there is room for.

        With `or_held`, one new replica that has loaded beside old ones is enough.
        """
        model, deployer, plan = change
        short_since = None
        while True:
            if lacks_room := await asyncio.to_thread(deployer.lacks_room, plan):
                if not short_since:
                    others = ", ".join(await asyncio.to_thread(deployer.neighbours)) or "nothing"
                    log.warning(_NO_ROOM, name, needs_of(plan.placed), others)
                short_since = short_since or time.monotonic()
                if self.models and time.monotonic() - short_since > _ROOM_SECONDS:
                    raise LoadError("the cluster has no room for its new replicas")
            versions = [report.version for report in model.aggregator.reports]
            is_enough = lacks_room or len(versions) >= plan.placed.replica_range[0]
            if is_enough and set(versions) == {plan.version}:
                return
            if or_held and await asyncio.to_thread(deployer.has_held_replica, plan):
                return
            await self._pause()

    async def _pause(self) -> None:
        if self.is_draining:
            raise LoadError("the server is shutting down")
        await asyncio.sleep(_POLL_SECONDS)

    def _retire(self, name: str, model: RemoteModel) -> None:
        async def retire() -> None:
            while model.open_requests:
                await asyncio.sleep(_POLL_SECONDS)
            model.close()
            await asyncio.to_thread(Deployer(self._connection, name).delete)

        task = asyncio.create_task(retire())
        self._retiring[task] = name, model
        task.add_done_callback(self._retiring.pop)


async def _keep_holding(deployer: Deployer, plan: Plan) -> None:
    while True:
        await asyncio.sleep(HOLD_SECONDS / 6)
        await asyncio.to_thread(deployer.hold, plan)
