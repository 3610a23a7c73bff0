"""A back end with its cache and graphs, ready to execute step plans."""

from typing import Any

from llm.runner.backend import Backend
from llm.runner.capacity import Capacity
from llm.runner.executor import RunnerStats, RunnerTraits
from llm.runner.graphs.buckets import BucketSizes
from llm.runner.graphs.dispatcher import GraphDispatcher
from llm.runner.graphs.policy import StepLimits
from llm.settings import EngineSettings
from llm.step import DRAFTING_STEP_TOKENS, Floats, SamplePlan, SlotTable, StepPlan, StepResult


class ModelRunner:
    """The `Executor` in the engine's own process.

    The back end has made its cache for these slots. Building a runner captures the graphs.
    """

    def __init__(
        self, settings: EngineSettings, backend: Backend[Any], slots: SlotTable, capacity: Capacity
    ) -> None:
        self.backend = backend
        self.slots = slots
        self.capacity = capacity
        self.lock = backend.lock
        self.traits = RunnerTraits(
            description=backend.description,
            cache_layout=backend.cache_layout,
            runs_ahead=backend.runs_ahead,
            stops_early=backend.stops_early,
            is_batch_invariant=backend.is_batch_invariant,
            attention_break_even=backend.attention_break_even,
            short_limit=backend.short_limit,
        )
        self._logits: Any = None
        step_tokens = settings.max_num_batched_tokens
        capture_tokens = settings.max_graph_capture_tokens
        # Without a cache, an input that is longer than the budget is a step of its own.
        whole_input = 0 if backend.cache_layout.groups else capacity.max_model_len
        largest_step = max(step_tokens, whole_input)
        if capture_tokens is None:
            capture_tokens = BucketSizes(1, largest_step).pad(step_tokens)
        limits = StepLimits(
            step_tokens=largest_step,
            decode_tokens=max(slots.count, DRAFTING_STEP_TOKENS),
            capture_tokens=capture_tokens,
            max_model_len=capacity.max_model_len,
            pages=capacity.pages,
        )
        self.dispatcher = GraphDispatcher(backend, limits, capacity.graph_bytes)
        self.dispatcher.warm_up()
        store = self.dispatcher.store
        has_graphs = backend.graphs.holds_memory and store.graphs
        left = capacity.graph_bytes - store.nbytes if has_graphs else 0
        store.nbytes += backend.prepare_sampling(left)

    def step(
        self, plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
    ) -> StepResult:
        if plan:
            self._logits = self.execute(plan)
        read = self.backend.sample(self._logits, sampling) if sampling else StepResult
        if ahead:
            self._logits = self.execute(ahead)
        return read()

    def try_step(self, plan: StepPlan) -> Floats:
        return self.backend.view(self.dispatcher.run_once(plan), 0)

    def wait(self) -> None:
        self.backend.wait()

    def stats(self) -> RunnerStats:
        store = self.dispatcher.store
        return RunnerStats(
            graphs=len(store.graphs),
            graph_bytes=store.nbytes,
            graph_captures=store.captures,
            graph_evictions=store.evictions,
            steps={phase: dict(paths) for phase, paths in self.dispatcher.steps.items()},
        )

    def execute(self, plan: StepPlan) -> Any:
        """Returns the logits that the plan's chunks ask for, in order."""
        return self.dispatcher.run(plan)
