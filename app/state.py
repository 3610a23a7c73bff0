"""A running server's models and settings, kept in step with its config files."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from app.config.deployment import Deployment
from app.config.files import ConfigFiles
from app.config.settings import Settings
from app.keyring import Keyring
from llm.errors import LoadError, first_line
from pool.settings import ModelSettings

if TYPE_CHECKING:
    from pool.catalog import Catalog

log = logging.getLogger(__name__)

Reader = Callable[[ConfigFiles], Deployment]

_FIXED_AT_START = (
    *("host", "port", "max_body_bytes", "keep_alive_seconds"),
    *("ssl_certfile", "ssl_keyfile", "log_format"),
)


class Configuration:
    """What the flags, the environment and the files said when they were last read."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self.files = ConfigFiles()
        self.first = read(self.files)
        self.keyring = Keyring(self.first.settings)

    def read_again(self) -> Deployment:
        deployment = self._read(self.files.forget())
        if self.first.names_models and not deployment.names_models:
            raise LoadError("it names no model any more")
        self.keyring.update(deployment.settings)
        return deployment


class ServerState:
    def __init__(self, catalog: "Catalog", configuration: Configuration) -> None:
        self.catalog = catalog
        self.keyring = configuration.keyring
        self.deployment = configuration.first
        self.reloads = Counter({"applied": 0, "failed": 0})
        self._configuration = configuration
        self._reloading = asyncio.Lock()

    @property
    def settings(self) -> Settings:
        return self.deployment.settings

    async def load(self) -> None:
        await self._apply(self.deployment, before={})

    async def reload(self) -> bool | LoadError:
        """Whether any model changed, or why the old ones go on serving."""
        async with self._reloading:
            try:
                deployment = self._configuration.read_again()
                changed = await self._apply(deployment, self.deployment.models)
            except Exception as error:
                is_fault = not isinstance(error, LoadError)
                cause = first_line(error)
                log.error("The new configuration is not applied: %s", cause, exc_info=is_fault)
                self.reloads["failed"] += 1
                refusal = LoadError(cause)
            else:
                self.reloads["applied"] += 1
                log.info("The new configuration is applied: %s", ", ".join(deployment.models))
                return changed
            await self.catalog.free_memory()
            return refusal

    async def watch_files(self) -> None:
        while True:
            await self._configuration.files.changed()
            await self.reload()

    async def _apply(self, deployment: Deployment, before: dict[str, ModelSettings]) -> bool:
        changed = await self.catalog.apply(deployment.models)
        self.deployment, first = deployment, self._configuration.first.settings
        if fixed := [n for n in _FIXED_AT_START if getattr(self.settings, n) != getattr(first, n)]:
            log.warning("These take effect only at the next start: %s", ", ".join(fixed))
        for name, theirs in deployment.ovms_slots.items():
            pool = self.catalog.models[name].stats().pool
            if deployment.models[name] != before.get(name) and theirs != pool.slots * pool.pooled:
                log.info("Graph queue of %s: %s. In OVMS: %s", name, pool, theirs or "off")
        return changed
