"""Decides, for every back end, which graph a pass replays or whether it runs eagerly."""

import logging
from functools import partial
from typing import Any

from llm.errors import LoadError, first_line
from llm.progress import with_progress
from llm.runner.backend import Backend, Graph
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphPolicy
from llm.runner.graphs.store import SeparateGraphs, SharedGraphs
from llm.step import Chunk

log = logging.getLogger(__name__)

# A step of several passes counts under the last of these that any of them took.
_PATHS = ("replay", "eager", "bypass")


class GraphDispatcher:
    """With a budget of 0, every step runs eagerly."""

    def __init__(self, backend: Backend[Any], policy: GraphPolicy, budget: float) -> None:
        self._backend = backend
        self._policy = policy
        self._budget = budget
        self._has_graphs = budget > 0 and backend.graphs != "none"
        store = SharedGraphs if backend.graphs == "shared" else SeparateGraphs
        self.store = store(partial(_capture, backend), budget)
        self.steps = {phase: dict.fromkeys(_PATHS, 0) for phase in ("prefill", "decode")}

    def warm_up(self) -> None:
        buckets = self._policy.buckets()
        # A Gaudi's workspace grows with each larger shape, which no graph should be charged for.
        is_rehearsed = self._backend.graphs == "separate"
        if is_rehearsed:
            self._rehearse(buckets)
        if self._has_graphs:
            self.store.fill(wanted := list(filter(self._is_captured_at_start, buckets)))
            if missing := len(wanted) - len(self.store.graphs):
                log.warning(
                    "%d of %d graphs failed, or do not fit in graph-memory-bytes (%.1f MiB)",
                    *(missing, len(wanted), self._budget / 2**20),
                )
        rest = [] if is_rehearsed else [b for b in buckets[:-1] if b not in self.store.graphs]
        self._rehearse([*rest, buckets[-1]])  # The largest must fit beside the graphs.

    def run(self, chunks: list[Chunk]) -> Any:
        """The logits that the chunks ask for, in order."""
        paths = []
        for part in self._policy.passes(chunks):
            path, logits = self._run_pass(part)
            paths.append(path)
        phase = "prefill" if any(chunk.is_prompt for chunk in chunks) else "decode"
        self.steps[phase][max(paths, key=_PATHS.index)] += 1
        return logits

    def _run_pass(self, part: ForwardBatch) -> tuple[str, Any]:
        if self._has_graphs and part.bypasses:
            return "bypass", self._backend.run_eager(part)
        if self._has_graphs and (graph := self.store.get(part.bucket)):
            return "replay", graph.replay(part)
        return "eager", self._backend.run_eager(part)

    def _is_captured_at_start(self, bucket: Bucket) -> bool:
        """Prompts on a context have many shapes. Those that cost memory wait until they come."""
        can_wait = bucket.is_prompt and bucket.blocks > 0 and self._backend.graphs == "separate"
        return self._policy.may_replay(bucket) and not can_wait

    def _rehearse(self, buckets: list[Bucket]) -> None:
        if not self._backend.compiles_shapes:
            return
        for bucket in with_progress(buckets[::-1], "Warming up", "shape", delay=1):
            try:
                with self._backend.turn:
                    self._backend.run_eager(ForwardBatch([], bucket))
                    self._backend.wait()
            except Exception as error:
                raise LoadError(
                    f"a step of {bucket} cannot run: {first_line(error)}. If memory ran out, "
                    "lower kv-cache-memory-bytes, graph-memory-bytes or max-num-batched-tokens"
                ) from error


def _capture(backend: Backend[Any], bucket: Bucket) -> Graph[Any]:
    with backend.turn:
        return backend.capture(bucket)
