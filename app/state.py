"""A running server's models and settings, kept in step with its config files."""

import asyncio
import logging
from collections import Counter

from app.config.live import LiveConfig
from app.config.resolved import ResolvedConfig
from app.config.settings import Settings
from app.summary import describe_model
from llm.errors import LoadError, first_line
from pool.service import Models

log = logging.getLogger(__name__)

_FIXED_AT_START = (
    "host",
    "port",
    "max_body_bytes",
    "keep_alive_seconds",
    "ssl_certfile",
    "ssl_keyfile",
    "log_format",
    "log_level",
    "otlp_traces_endpoint",
    "ray_address",
)


class ServerState:
    def __init__(self, catalog: Models, config: LiveConfig) -> None:
        self.catalog = catalog
        self.config = config
        self.settings: Settings = config.first.settings
        self.reloads = Counter({"applied": 0, "failed": 0})
        self.adapter_bases: dict[str, str] = {}  # Those of the config that was applied last.
        self._applied: ResolvedConfig | None = None
        self._applying = asyncio.Lock()

    async def apply(self) -> bool:
        """Serves the models of the latest config. Returns whether any changed."""
        async with self._applying:
            resolved = self.config.latest
            before = {name: model.source for name, model in self.catalog.models.items()}
            changed = await self.catalog.apply(resolved.models)
            self.adapter_bases = resolved.adapter_bases
            for name, model in self.catalog.models.items():
                if model.source != before.get(name):
                    describe_model(name, model.stats())
            self._log_differences(resolved)
            self._applied, self.settings = resolved, resolved.settings
            return changed

    async def reload(self) -> bool | LoadError:
        """Reads and applies the config. Returns whether a model changed, or why it failed."""
        try:
            # This does not wait for a load in progress, since a key may have been withdrawn.
            self.config.read_again()
            changed = await self.apply()
        except Exception as error:
            cause, is_fault = first_line(error), not isinstance(error, LoadError)
            log.error("The new configuration is not applied: %s", cause, exc_info=is_fault)
        else:
            self.reloads["applied"] += 1
            names, keys = ", ".join(self.catalog.models), len(self.config.keys)
            log.info("The new configuration is applied: %s; API keys: %d", names, keys)
            return changed
        self.reloads["failed"] += 1
        await self.catalog.free_memory()
        return LoadError(cause)

    def _log_differences(self, resolved: ResolvedConfig) -> None:
        new, first = resolved.settings, self.config.first.settings
        if fixed := [
            name for name in _FIXED_AT_START if getattr(new, name) != getattr(first, name)
        ]:
            log.warning("These take effect only at the next start: %s", ", ".join(fixed))
        before = self._applied.models if self._applied else {}
        for name, theirs in resolved.ovms_slots.items():
            pool = self.catalog.models[name].stats().pool
            ours = pool.slots if pool.pooled else 0
            if resolved.models[name] != before.get(name) and theirs != ours:
                log.info("Graph queue of %s: %s. In OVMS: %s", name, pool, theirs or "off")
