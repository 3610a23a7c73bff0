"""A running server's models and settings, kept in step with its config files."""

import asyncio
import logging
from collections import Counter

from app.config.configuration import Configuration
from app.config.deployment import Deployment
from app.config.settings import Settings
from app.summary import describe_model
from llm.errors import LoadError, first_line
from pool.service import Models

log = logging.getLogger(__name__)

_FIXED_AT_START = (
    *("host", "port", "max_body_bytes", "keep_alive_seconds"),
    *("ssl_certfile", "ssl_keyfile", "log_format", "ray_address"),
)


class ServerState:
    def __init__(self, catalog: Models, configuration: Configuration) -> None:
        self.catalog = catalog
        self.configuration = configuration
        self.settings: Settings = configuration.first.settings
        self.reloads = Counter({"applied": 0, "failed": 0})
        self._applied: Deployment | None = None
        self._applying = asyncio.Lock()

    async def apply(self) -> bool:
        """Serves the models that were last read. Whether any changed."""
        async with self._applying:
            deployment = self.configuration.latest
            before = {name: model.source for name, model in self.catalog.models.items()}
            changed = await self.catalog.apply(deployment.models)
            for name, model in self.catalog.models.items():
                if model.source != before.get(name):
                    describe_model(name, model.stats())
            self._log_differences(deployment)
            self._applied, self.settings = deployment, deployment.settings
            return changed

    async def reload(self) -> bool | LoadError:
        """Whether any model changed, or why the old ones go on serving."""
        try:
            self.configuration.read_again()  # Not behind a load: a key may have been withdrawn.
            changed = await self.apply()
        except Exception as error:
            cause, is_fault = first_line(error), not isinstance(error, LoadError)
            log.error("The new configuration is not applied: %s", cause, exc_info=is_fault)
        else:
            self.reloads["applied"] += 1
            names, keys = ", ".join(self.catalog.models), len(self.configuration.keys)
            log.info("The new configuration is applied: %s; API keys: %d", names, keys)
            return changed
        self.reloads["failed"] += 1
        await self.catalog.free_memory()
        return LoadError(cause)

    def _log_differences(self, deployment: Deployment) -> None:
        new, first = deployment.settings, self.configuration.first.settings
        if fixed := [
            name for name in _FIXED_AT_START if getattr(new, name) != getattr(first, name)
        ]:
            log.warning("These take effect only at the next start: %s", ", ".join(fixed))
        before = self._applied.models if self._applied else {}
        for name, theirs in deployment.ovms_slots.items():
            pool = self.catalog.models[name].stats().pool
            if deployment.models[name] != before.get(name) and theirs != pool.slots * pool.pooled:
                log.info("Graph queue of %s: %s. In OVMS: %s", name, pool, theirs or "off")
