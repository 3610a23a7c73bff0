"""The one owner of captured graphs, for every back end."""

import logging
from typing import Any

from llm.backends.base import Backend, Graph
from llm.engine.rows import Chunk
from llm.errors import first_line
from llm.graphs.policy import GraphPolicy

log = logging.getLogger(__name__)


class GraphDispatcher:
    """With no policy, every step runs eagerly."""

    def __init__(self, backend: Backend[Any], policy: GraphPolicy | None) -> None:
        self._backend = backend
        self._policy = policy
        self._graphs: dict[int, Graph[Any]] = {}
        self.graph_bytes = 0
        self.steps = {
            phase: {"replay": 0, "bypass": 0, "eager": 0} for phase in ("prefill", "decode")
        }

    def warm_up(self) -> None:
        """Captures every graph that a step can ask for. A bucket that fails runs eagerly."""
        for bucket in self._policy.reachable_buckets() if self._policy else ():
            try:
                graph = self._backend.capture(bucket)
            except Exception as error:
                log.warning("No graph for %d tokens, so eager: %s", bucket, first_line(error))
            else:
                self._graphs[bucket] = graph
                self.graph_bytes += graph.nbytes

    def run(self, chunks: list[Chunk]) -> Any:
        """The logits that the chunks ask for, in order."""
        steps = self.steps["prefill" if any(chunk.is_prompt for chunk in chunks) else "decode"]
        bucket = self._policy.choose(chunks) if self._policy else None
        if bucket in self._graphs:
            steps["replay"] += 1
            return self._graphs[bucket].replay(chunks)
        steps["bypass" if self._policy and bucket is None else "eager"] += 1
        return self._backend.run_eager(chunks)
