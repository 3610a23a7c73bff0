"""All that the engine asks of a model runner, in calls that can cross a process boundary."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llm.cache.layout import CacheLayout
from llm.device_lock import DeviceLock
from llm.runner.capacity import Capacity
from llm.step import Floats, SamplePlan, SlotTable, StepPlan, StepResult


@dataclass(frozen=True, kw_only=True)
class RunnerTraits:
    """What never changes about a runner. `Backend` explains each."""

    description: str
    cache_layout: CacheLayout
    runs_ahead: bool
    stops_early: bool
    is_batch_invariant: bool
    attention_break_even: float
    short_limit: int | None


class RunnerStats(NamedTuple):
    graphs: int
    graph_bytes: int
    graph_captures: int
    graph_evictions: int
    steps: dict[str, dict[str, int]]  # By phase, then by path.


class Executor(Protocol):
    """Runs plans on a model runner, in this process or in others.

    A runner reads the slot table only during a call, and the engine writes it only between calls.
    So the table may lie in shared memory, without a lock.
    """

    traits: RunnerTraits
    capacity: Capacity
    slots: SlotTable
    lock: DeviceLock  # The engine holds it for each step.

    def step(
        self, plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
    ) -> StepResult:
        """Starts `plan`, then `sampling` from the newest logits, and then `ahead`.

        Only then does it wait for the samples, so a later call reads what `ahead` computes.
        Without `sampling` it waits for nothing.
        """

    def try_step(self, plan: StepPlan) -> Floats:
        """Returns the plan's first row of logits, and changes no counter and no graph."""

    def wait(self) -> None:
        """Waits until all steps have ended. Raises if the device is lost."""

    def stats(self) -> RunnerStats:
        """Any thread may ask, and it never waits for a step."""
