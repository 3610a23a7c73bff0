"""A back end with its cache and graphs, ready to execute step plans."""

from typing import Any

from llm.runner.backend import Backend
from llm.runner.capacity import Capacity
from llm.runner.graphs.buckets import BucketSizes
from llm.runner.graphs.dispatcher import GraphDispatcher
from llm.runner.graphs.policy import StepLimits
from llm.settings import EngineSettings
from llm.step import DRAFTING_STEP_TOKENS, SlotTable, StepPlan


class ModelRunner:
    """The back end has made its cache for these slots. Building a runner captures the graphs."""

    def __init__(
        self, settings: EngineSettings, backend: Backend[Any], slots: SlotTable, capacity: Capacity
    ) -> None:
        self.backend = backend
        self.slots = slots
        self.capacity = capacity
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

    def execute(self, plan: StepPlan) -> Any:
        """Returns the logits that the plan's chunks ask for, in order."""
        return self.dispatcher.run(plan)
