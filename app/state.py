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

Outcome = bool | LoadError  # Of a reload: whether a model changed, or why it failed.

# Reloads that are asked for within this time share one reading of the files.
_MERGE_SECONDS = 0.05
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
        self._next_read: asyncio.Task[Outcome] | None = None
        self._next_apply: asyncio.Task[Outcome] | None = None

    async def apply(self) -> bool:
        """Serves the models of the latest config. Returns whether any changed. One at a time."""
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

    def reload(self) -> asyncio.Task[Outcome]:
        """Asks for the config to be read and applied. Those who ask at once share one task."""
        self._next_read = self._next_read or asyncio.create_task(self._read_and_apply())
        return self._next_read

    async def _read_and_apply(self) -> Outcome:
        await asyncio.sleep(_MERGE_SECONDS)
        self._next_read = None
        try:
            # This does not wait for a load in progress, since a key may have been withdrawn.
            self.config.read_again()
        except Exception as error:
            return self._failed(error)
        self._next_apply = self._next_apply or asyncio.create_task(self._apply_in_turn())
        return await self._next_apply

    async def _apply_in_turn(self) -> Outcome:
        """Applies the latest of all the configs that were read while it waited."""
        async with self._applying:
            self._next_apply = None
            try:
                changed = await self.apply()
            except Exception as error:
                failure = self._failed(error)
            else:
                self.reloads["applied"] += 1
                names, keys = ", ".join(self.catalog.models), len(self.config.keys)
                log.info("The new configuration is applied: %s; API keys: %d", names, keys)
                return changed
            # Only now has the error let go of what the load had made.
            await self.catalog.free_memory()
            return failure

    def _failed(self, error: Exception) -> LoadError:
        cause, is_fault = first_line(error), not isinstance(error, LoadError)
        log.error("The new configuration is not applied: %s", cause, exc_info=is_fault)
        self.reloads["failed"] += 1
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
