"""The served models by name, when each is a set of replicas."""

import asyncio
import logging
from collections.abc import Mapping

from llm.errors import LoadError
from pool.cluster.connection import Connection
from pool.cluster.deployment import Deployer, version_of
from pool.cluster.mail import Inbox
from pool.cluster.remote_model import RemoteModel
from pool.settings import ModelSettings
from pool.source import naming

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Fleet:
    # Ray replaces a replica whose engine fails.
    has_failed = has_hung = False

    def __init__(self, connection: Connection) -> None:
        self.models: dict[str, RemoteModel] = {}
        self.is_draining = False
        self._connection = connection
        self._deployer = Deployer(connection)
        self._inbox: Inbox | None = None
        self._retiring: dict[asyncio.Task[None], tuple[str, RemoteModel]] = {}

    @property
    def retiring(self) -> int:
        return len(self._retiring)

    @property
    def open_requests(self) -> int:
        models = [*self.models.values(), *(model for _, model in self._retiring.values())]
        return sum(model.open_requests for model in models)

    async def apply(self, wanted: Mapping[str, ModelSettings]) -> bool:
        """Whether anything changed. If a model cannot load, the others are put back."""
        changed: dict[str, RemoteModel] = {}
        versions = {name: version_of(settings) for name, settings in wanted.items()}
        try:
            for name, settings in wanted.items():
                old = self.models.get(name)
                if not old or (old.settings, old.source) != (settings, versions[name]):
                    with naming(name, wanted):
                        changed[name] = await self._deploy(name, settings, versions[name])
                        await self._until_serving(name, changed[name], settings, versions[name])
        except LoadError:
            for name, model in changed.items():
                await self._put_back(name, model)
            raise
        for name, model in changed.items():
            model.settings, model.source = wanted[name], versions[name]
            self.models[name] = model
        gone = self.models.keys() - wanted.keys()
        for name in gone:
            log.info("Retiring %s", name)
            self._retire(name, self.models.pop(name))
        return bool(changed or gone)

    async def close(self) -> None:
        """Fails the requests that are still open."""
        for model in self.models.values():
            model.close()
        if self._inbox:
            await self._inbox.close()
        while self.open_requests:
            await asyncio.sleep(0.01)

    async def free_memory(self) -> None:
        """A front door holds no model."""

    async def _deploy(self, name: str, settings: ModelSettings, version: str) -> RemoteModel:
        log.info("Loading %s. The replicas' logs are in %s", name, self._connection.log_folder)
        self._inbox = self._inbox or Inbox(self._connection.host)
        while any(name == retired for retired, _ in self._retiring.values()):
            await asyncio.sleep(_POLL_SECONDS)
        handle = await asyncio.to_thread(self._deployer.deploy, name, settings, version)
        return self.models.get(name) or RemoteModel(name, handle, self._inbox, settings)

    async def _until_serving(
        self, name: str, model: RemoteModel, settings: ModelSettings, version: str
    ) -> None:
        """With all the replicas that are wanted, or as many as there is room for."""
        has_warned = False
        while True:
            lacks_room = await asyncio.to_thread(self._deployer.lacks_room, name)
            if lacks_room and not has_warned:
                log.warning("The cluster has no room yet for every replica of %s", name)
                has_warned = True
            versions = [report.version for report in model.census.reports]
            is_enough = lacks_room or len(versions) >= settings.replica_range[0]
            if is_enough and set(versions) == {version}:
                return
            if self.is_draining:
                raise LoadError("the server is shutting down")
            await asyncio.sleep(_POLL_SECONDS)

    async def _put_back(self, name: str, model: RemoteModel) -> None:
        if name in self.models:
            await asyncio.to_thread(self._deployer.deploy, name, model.settings, str(model.source))
        else:
            model.close()
            await asyncio.to_thread(self._deployer.delete, name)

    def _retire(self, name: str, model: RemoteModel) -> None:
        async def retire() -> None:
            while model.open_requests:
                await asyncio.sleep(_POLL_SECONDS)
            model.close()
            await asyncio.to_thread(self._deployer.delete, name)

        task = asyncio.create_task(retire())
        self._retiring[task] = name, model
        task.add_done_callback(self._retiring.pop)
