"""The part of a load that touches the device: weights, tower, adapters, cache and graphs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from llm.adapters import CheckedAdapter, pack_adapters
from llm.backends.device import Device
from llm.backends.select import Selection
from llm.cache.layout import CacheLayout
from llm.engine.image_encoder import Encode
from llm.memory.kept_weights import KeptWeights
from llm.runner.backend import Backend
from llm.runner.capacity import Capacity
from llm.runner.executor import Executor
from llm.runner.model_runner import ModelRunner
from llm.settings import EngineSettings
from llm.step import AdapterWeights, SlotTable
from llm.vision_loading import TowerPlan, load_tower
from llm.weights.checkpoint import Checkpoint


class LoadedWeights(NamedTuple):
    """What is known of a back end once it has its weights."""

    cache_layout: CacheLayout
    graphs_hold_memory: bool
    swaps_adapters: bool
    kept: Any  # On a card, this holds the weights for a later load of the same model.


class Builder(Protocol):
    """Builds one model's runner, in this process or in the ranks'. Call the methods in order."""

    def load_weights(self, checkpoint: Checkpoint, kept: Any) -> LoadedWeights:
        """With what an earlier load has `kept`, it reads none."""

    def load_tower(self, checkpoint: Checkpoint, plan: TowerPlan) -> Encode: ...

    def load_adapters(
        self, base: Checkpoint, adapters: Mapping[str, CheckedAdapter]
    ) -> list[AdapterWeights]:
        """Where the back end swaps adapters, it may be called again while steps run."""

    def start(self, slot_count: int, capacity: Capacity) -> Executor:
        """Makes the cache and captures the graphs."""


class LocalBuilder:
    backend: Backend[Any]

    def __init__(
        self, settings: EngineSettings, device: Device, selection: Selection, vocab_size: int
    ) -> None:
        self._settings = settings
        self._device = device
        self._selection = selection
        self._vocab_size = vocab_size

    def load_weights(self, checkpoint: Checkpoint, kept: KeptWeights | None) -> LoadedWeights:
        decoder = self._selection.decoder
        checkpoint.fetch_weights()
        if kept and decoder:
            kept.lend(decoder.weights)
        with self._device.holding("the weights"):
            self.backend = backend = self._selection.build(checkpoint)
        if kept:
            backend.description = kept.description
        elif decoder and self._device.is_accelerator:
            kept = KeptWeights(decoder.weights, backend.description)
        return LoadedWeights(
            cache_layout=backend.cache_layout,
            graphs_hold_memory=backend.graphs.holds_memory,
            swaps_adapters=backend.swaps_adapters,
            kept=kept,
        )

    def load_tower(self, checkpoint: Checkpoint, plan: TowerPlan) -> Encode:
        return load_tower(plan, self.backend)

    def load_adapters(
        self, base: Checkpoint, adapters: Mapping[str, CheckedAdapter]
    ) -> list[AdapterWeights]:
        assert self._selection.decoder
        with self._device.holding("the adapters"):
            return pack_adapters(adapters, self.backend, self._selection.decoder.weights, base)

    def start(self, slot_count: int, capacity: Capacity) -> ModelRunner:
        tables = self.backend.cache_layout.tables
        slots = SlotTable(slot_count, capacity.max_model_len, self._vocab_size, tables)
        self.allocate(slots, capacity)
        return ModelRunner(self._settings, self.backend, slots, capacity)

    def allocate(self, slots: SlotTable, capacity: Capacity) -> None:
        with self.backend.lock, self._device.holding("the KV cache"):
            self.backend.allocate(slots, capacity.pages)
