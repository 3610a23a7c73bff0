"""Builds and runs a model in the ranks' processes, on behalf of the server's."""

from collections.abc import Callable, Mapping
from operator import attrgetter, getitem
from typing import NamedTuple

from llm.adapters import CheckedAdapter
from llm.building import LoadedWeights
from llm.device_lock import DEVICE_LOCKS
from llm.engine.image_encoder import Encode
from llm.media import Embeddings, Tile
from llm.rank import exchange_bytes
from llm.ranks.device import RankDevices, with_threads_of_one_rank
from llm.ranks.part import ModelPart, sendable
from llm.ranks.pickling import packed_plans
from llm.ranks.processes import Handle
from llm.ranks.slots import TableShape
from llm.runner.capacity import Capacity
from llm.runner.executor import RunnerStats, RunnerTraits
from llm.settings import EngineSettings
from llm.step import AdapterWeights, Floats, SamplePlan, SlotTable, StepPlan, StepResult
from llm.vision_loading import TowerPlan
from llm.weights.checkpoint import Checkpoint


class _KeptInRanks(NamedTuple):
    handle: Handle
    devices: RankDevices  # Their processes must last as long as the weights.


class RankBuilder:
    """The `Builder` for ranks. It builds the same way in each of them."""

    def __init__(self, settings: EngineSettings, devices: RankDevices, vocab_size: int) -> None:
        self._settings = with_threads_of_one_rank(settings)
        self._devices = devices
        self._processes = devices.processes
        self._vocab_size = vocab_size

    def load_weights(self, checkpoint: Checkpoint, kept: _KeptInRanks | None) -> LoadedWeights:
        devices, processes, exchange = self._devices, self._processes, None
        checkpoint.fetch_weights()
        if processes.size > 1:
            if devices.is_accelerator or self._settings.backend not in ("auto", "cpu"):
                devices.form_group()
            else:
                _, exchange = processes.share(exchange_bytes(processes.size))
        self._part = processes.create(
            ModelPart, self._settings, devices.handle, checkpoint, exchange
        )
        held = processes.create(
            ModelPart.load_weights, self._part, checkpoint, kept and kept.handle
        )
        loaded = processes.call(sendable, held)[0]
        self._tables = loaded.cache_layout.tables
        if loaded.kept:
            kept = _KeptInRanks(processes.create(attrgetter("kept"), held), devices)
        return loaded._replace(kept=kept)

    def load_tower(self, checkpoint: Checkpoint, plan: TowerPlan) -> Encode:
        processes, part = self._processes, self._part
        processes.call(ModelPart.load_tower, part, checkpoint)

        def encode(tiles: list[Tile], is_wanted: Callable[[], bool]) -> Embeddings:
            return processes.call_first(ModelPart.encode, part, tiles, is_wanted=is_wanted)

        return encode

    def load_adapters(
        self, base: Checkpoint, adapters: Mapping[str, CheckedAdapter]
    ) -> list[AdapterWeights]:
        processes, weights = self._processes, []
        together = processes.create(ModelPart.load_adapters, self._part, base, adapters)
        for index in range(len(adapters)):
            own = processes.create(getitem, together, index)
            sizes = processes.call(attrgetter("nbytes"), own)
            nbytes = max(sizes) if self._devices.is_accelerator else sum(sizes)
            weights.append(AdapterWeights(handle=own.number, nbytes=nbytes, memory=own))
        return weights

    def start(self, slot_count: int, capacity: Capacity) -> "RankExecutor":
        devices, processes, part = self._devices, self._processes, self._part
        shape = TableShape(
            slots=slot_count,
            max_model_len=capacity.max_model_len,
            vocab_size=self._vocab_size,
            tables=self._tables,
        )
        memory, shared = processes.share(shape.nbytes)
        slots = shape.table_in(memory)
        processes.call(ModelPart.allocate, part, shape, shared, capacity)
        if processes.size == 1:
            started = processes.call(ModelPart.start, part, capacity)
        else:  # A warm-up reduces, so no other model's step may come between its parts.
            turns, shared_turns = processes.share(8)
            with DEVICE_LOCKS[devices.kind].held_for_ranks(lambda: memoryview(turns).cast("Q")[0]):
                started = processes.call_together(
                    ModelPart.start_counting, part, capacity, shared_turns
                )
        traits, stats = started[0]
        return RankExecutor(
            devices, part, traits=traits, stats=stats, slots=slots, capacity=capacity
        )


class RankExecutor:
    """The `Executor` for ranks. Its traits, capacity and stats are the first rank's.

    A call ends only when every rank has returned from it, and so has read the slot table.
    """

    def __init__(
        self,
        devices: RankDevices,
        part: Handle,
        *,
        traits: RunnerTraits,
        stats: RunnerStats,
        slots: SlotTable,
        capacity: Capacity,
    ) -> None:
        self.traits = traits
        self.slots = slots
        self.capacity = capacity
        self.lock = DEVICE_LOCKS[devices.kind]
        self._devices = devices  # Their processes last as long as this does.
        self._call = devices.processes.call_together
        self._part = part
        self._stats = stats

    def step(
        self, plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
    ) -> StepResult:
        first = self._call(ModelPart.step, self._part, *packed_plans(plan, sampling, ahead))[0]
        assert first
        result, self._stats = first
        return result

    def try_step(self, plan: StepPlan) -> Floats:
        return self._call(ModelPart.try_step, self._part, plan)[0]

    def wait(self) -> None:
        self._call(ModelPart.wait, self._part)

    def stats(self) -> RunnerStats:
        return self._stats
