"""Decides, for every back end, which graph a batch replays or whether it runs eagerly."""

import logging
from functools import partial
from typing import Any

from llm.errors import LoadError, first_line
from llm.progress import with_progress
from llm.runner.backend import Backend, Graph
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import StepLimits
from llm.runner.graphs.store import SeparateGraphs, SharedGraphs
from llm.step import StepPlan

log = logging.getLogger(__name__)

# A step of several batches counts under the last of these that any of them took.
_PATHS = ("replay", "eager", "bypass")


class GraphDispatcher:
    """With a budget of 0, every step runs eagerly."""

    def __init__(self, backend: Backend[Any], limits: StepLimits, budget: float) -> None:
        self._backend = backend
        self._kind = backend.graphs.kind
        self._policy = backend.graphs.policy(limits)
        self._budget = budget
        self._has_graphs = budget > 0 and self._kind != "none"
        store = SharedGraphs if self._kind == "shared" else SeparateGraphs
        self.store = store(partial(_capture, backend), budget)
        self.steps = {phase: dict.fromkeys(_PATHS, 0) for phase in ("prefill", "decode")}

    def warm_up(self) -> None:
        """Captures the graphs that are wanted at start, and runs each shape that must compile."""
        if self._has_graphs and self._kind == "compiled":
            log.info(
                "With torch.compile there are no graphs to hold memory. A prompt that bypasses "
                "runs uncompiled, which shortens the warm-up and saves no memory"
            )
        buckets = self._policy.buckets()
        # A Gaudi's workspace grows with each larger shape, which no graph should be charged for.
        runs_shapes_first = self._kind == "separate"
        if runs_shapes_first:
            self._run_shapes(buckets)
        if self._has_graphs:
            self.store.fill(wanted := list(filter(self._is_captured_at_start, buckets)))
            if missing := len(wanted) - len(self.store.graphs):
                log.warning(
                    "%d of %d graphs failed, or do not fit in graph-memory-bytes (%.1f MiB)",
                    missing,
                    len(wanted),
                    self._budget / 2**20,
                )
        rest = [] if runs_shapes_first else [b for b in buckets[:-1] if b not in self.store.graphs]
        self._run_shapes([*rest, buckets[-1]])  # The largest must fit beside the graphs.

    def run(self, plan: StepPlan) -> Any:
        """Returns the logits that the plan's chunks ask for, in order."""
        paths = []
        for batch in self._policy.batches(plan):
            path, logits = self._run_batch(batch)
            paths.append(path)
        phase = "prefill" if any(chunk.is_prompt for chunk in plan.chunks) else "decode"
        self.steps[phase][max(paths, key=_PATHS.index)] += 1
        return logits

    def run_once(self, plan: StepPlan) -> Any:
        """Runs a step of one batch eagerly, so that no counter and no graph changes."""
        [batch] = self._policy.batches(plan)
        return self._backend.run_eager(batch)

    def _run_batch(self, batch: ForwardBatch) -> tuple[str, Any]:
        if self._has_graphs and batch.bypasses:
            return "bypass", self._backend.run_eager(batch)
        if self._has_graphs and (graph := self.store.get(batch.bucket)):
            return "replay", graph.replay(batch)
        return "eager", self._backend.run_eager(batch)

    def _is_captured_at_start(self, bucket: Bucket) -> bool:
        """Prompts on a context have many shapes. Those that cost memory are captured on demand."""
        can_wait = bucket.is_prompt and bucket.pages > 0 and self._kind == "separate"
        return self._policy.may_replay(bucket) and not can_wait

    def _run_shapes(self, buckets: list[Bucket]) -> None:
        if not self._backend.graphs.compiles_shapes:
            return
        for bucket in with_progress(buckets[::-1], "Warming up", "shape", delay=1):
            try:
                with self._backend.lock:
                    self._backend.run_eager(ForwardBatch([], bucket))
                    self._backend.wait()
            except Exception as error:
                raise LoadError(
                    f"a step of {bucket} cannot run: {first_line(error)}. If memory ran out, "
                    "lower kv-cache-memory-bytes, graph-memory-bytes or max-num-batched-tokens"
                ) from error


def _capture(backend: Backend[Any], bucket: Bucket) -> Graph[Any]:
    with backend.lock:
        return backend.capture(bucket)
