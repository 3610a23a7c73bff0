"""Holds the served models by name, when each is a set of replicas on Ray."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

from msgspec.structs import replace

from llm.errors import LoadError
from pool.cluster.connection import Connection, needs_of
from pool.cluster.deployment import Deployer
from pool.cluster.event_channel import EventReceiver
from pool.cluster.plan import Plan, origin_of
from pool.cluster.remote_model import RemoteModel
from pool.settings import ModelSettings, own_names
from pool.source import naming

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# How long a reload waits for a cluster to grow. Later reloads wait behind it.
_ROOM_SECONDS = 300
_NO_ROOM = "No room yet for every replica of %s (%s). The cluster also serves %s"


class RayCatalog:
    # Ray replaces a replica whose engine fails.
    has_failed = has_hung = False

    def __init__(self, connection: Connection) -> None:
        self.models: dict[str, RemoteModel] = {}
        self.own_names: dict[str, str] = {}
        self.is_draining = False
        self._connection = connection
        self._origins: dict[str, str] = {}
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
        changed: dict[str, tuple[RemoteModel, Plan]] = {}
        most = sum(each.replica_range[1] for each in wanted.values())
        async with AsyncExitStack() as undo:
            # New models first: until they serve, no client can have seen the change.
            for name, settings in sorted(wanted.items(), key=lambda each: each[0] in self.models):
                is_served = name in self.models and self.models[name].aggregator.reports
                if not (is_served and self._origins[name] == origin_of(settings, most)):
                    with naming(name, wanted):
                        changed[name] = await self._deploy(name, settings, most, undo)
            undo.pop_all()
        for name, (model, plan) in changed.items():
            model.settings, model.source = plan.placed, plan.version
            self.models[name], self._origins[name] = model, plan.origin
            await asyncio.to_thread(Deployer(self._connection, name).keep, plan)
        gone = self.models.keys() - wanted.keys()
        for name in gone:
            log.info("Retiring %s", name)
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

    async def _deploy(
        self, name: str, settings: ModelSettings, most: int, undo: AsyncExitStack
    ) -> tuple[RemoteModel, Plan]:
        self._receiver = self._receiver or EventReceiver(self._connection.host)
        while any(name == retired for retired, _ in self._retiring.values()):
            await asyncio.sleep(_POLL_SECONDS)
        deployer = Deployer(self._connection, name)
        plan = await asyncio.to_thread(deployer.plan, settings, most)
        model = self.models.get(name)
        if not model or model.source != plan.version:
            log.info("Loading %s. The replicas' logs are in %s", name, self._connection.log_folder)
        undo.push_async_callback(asyncio.to_thread, deployer.roll_back, plan)
        handle = await asyncio.to_thread(deployer.deploy, plan)
        if not model:
            model = RemoteModel(name, handle, self._receiver, plan.placed, deployer.trouble)
            undo.callback(model.close)
        await self._until_serving(name, model, deployer, plan)
        return model, plan

    async def _until_serving(
        self, name: str, model: RemoteModel, deployer: Deployer, plan: Plan
    ) -> None:
        """Waits for all the wanted replicas, or for as many as there is room for."""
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
