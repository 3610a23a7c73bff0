"""One rank's part of one model. All of this runs in that rank's process."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from mmap import mmap
from typing import Any

import numpy as np

from llm.adapters import CheckedAdapter
from llm.backends.device import Device
from llm.backends.select import select_backend
from llm.building import LoadedWeights, LocalBuilder
from llm.cache.layout import CacheLayout
from llm.media import Embeddings, Tile
from llm.models.config import read_config
from llm.rank import Rank
from llm.ranks import serve
from llm.ranks.slots import TableShape
from llm.runner.capacity import Capacity
from llm.runner.executor import RunnerStats, RunnerTraits
from llm.runner.model_runner import ModelRunner
from llm.settings import EngineSettings
from llm.step import AdapterWeights, Floats, SamplePlan, StepPlan, StepResult
from llm.vision_loading import RunsTowers, VisionLoader
from llm.weights.checkpoint import Checkpoint


class ModelPart:
    """Its methods follow those of `Builder`, and then those of `Executor`."""

    def __init__(
        self,
        settings: EngineSettings,
        device: Device,
        checkpoint: Checkpoint,
        exchange: mmap | None,
    ) -> None:
        self._settings = settings
        self._rank = Rank(*serve.own_rank(), exchange=exchange)
        self._config = config = read_config(checkpoint, may_pool=settings.runner == "auto")
        self._selection = select_backend(settings, device, config, self._rank)
        self._builder = LocalBuilder(settings, device, self._selection, config.vocab_size)
        self._has_adapters = False

    def load_weights(self, checkpoint: Checkpoint, kept: Any) -> LoadedWeights:
        """The result stays here; `sendable` gives the server its part."""
        return self._builder.load_weights(checkpoint, kept)

    def load_tower(self, checkpoint: Checkpoint) -> None:
        """Only the first rank runs it. The others must still take its embeddings."""
        vision = VisionLoader(self._settings, self._config, checkpoint, self._selection)
        plan, backend = vision.make_plan(checkpoint.tokenizer), self._builder.backend
        assert isinstance(backend, RunsTowers)
        if self._rank.index:
            backend.add_tower(plan.vision.tower)
        else:
            checkpoint.fetch_weights()
            self._encode = self._builder.load_tower(checkpoint, plan)

    def encode(self, tiles: list[Tile]) -> Embeddings:
        return self._encode(tiles, serve.is_awaited)

    def load_adapters(
        self, base: Checkpoint, adapters: Mapping[str, CheckedAdapter]
    ) -> list[AdapterWeights]:
        self._has_adapters = True
        base.fetch_weights()
        return self._builder.load_adapters(base, adapters)

    def allocate(self, shape: TableShape, memory: mmap, capacity: Capacity) -> None:
        self._slots = slots = shape.table_in(memory)
        # The server names an adapter by its `Handle`, and each rank's back end by an address.
        self._adapter_numbers, slots.adapters = slots.adapters, np.zeros_like(slots.adapters)
        self._builder.allocate(slots, capacity)

    def start(self, capacity: Capacity) -> tuple[RunnerTraits, RunnerStats]:
        self._runner = ModelRunner(self._settings, self._builder.backend, self._slots, capacity)
        traits = self._runner.traits
        return replace(traits, cache_layout=_sizes_of(traits.cache_layout)), self._runner.stats()

    def start_counting(self, capacity: Capacity, turns: mmap) -> tuple[RunnerTraits, RunnerStats]:
        """Each shape takes a turn at the device, so `turns` shows the server that it moves."""
        with self._builder.backend.lock.counting_turns(memoryview(turns).cast("Q")):
            return self.start(capacity)

    def step(
        self, plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None
    ) -> tuple[StepResult, RunnerStats] | None:
        """Only the first rank answers."""
        runner, is_first = self._runner, self._rank.index == 0
        if self._has_adapters:
            self._find_adapters(plan, ahead)
        # A card that runs ahead feeds itself its tokens, so there every rank draws the same ones.
        samples = is_first or runner.traits.runs_ahead
        with runner.lock:
            result = runner.step(plan, sampling if samples else None, ahead)
        return (result, runner.stats()) if is_first else None

    def try_step(self, plan: StepPlan) -> Floats:
        with self._runner.lock:
            return self._runner.try_step(plan)

    def wait(self) -> None:
        with self._runner.lock:
            self._runner.wait()

    def _find_adapters(self, *plans: StepPlan | None) -> None:
        slots = [chunk.slot for plan in plans if plan for chunk in plan.chunks]
        numbers = self._adapter_numbers[slots].tolist()
        self._slots.adapters[slots] = [serve.kept(each).handle if each else 0 for each in numbers]


def sendable(loaded: LoadedWeights) -> LoadedWeights:
    """Without what lies on the device. `kept` only says whether anything is."""
    return loaded._replace(cache_layout=_sizes_of(loaded.cache_layout), kept=bool(loaded.kept))


def _sizes_of(layout: CacheLayout) -> CacheLayout:
    """The placements name the states, which hold the cache itself."""
    sizes = copy(layout)
    sizes.placements = {}
    sizes.groups = [replace(group, placements={}) for group in layout.groups]
    return sizes
