"""Keeps captured graphs within a budget of bytes."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from llm.errors import first_line
from llm.progress import with_progress
from llm.runner.backend import Graph
from llm.runner.graphs.buckets import Bucket

log = logging.getLogger(__name__)

# Demand fades by half over this many batches, so that the graphs follow the load.
_HALF_LIFE = 512


class GraphStore:
    def __init__(self, capture: Callable[[Bucket], Graph[Any]], budget: float) -> None:
        self.graphs: dict[Bucket, Graph[Any]] = {}
        self.nbytes = self.captures = self.evictions = 0
        self._capture = capture
        self._budget = budget

    def fill(self, buckets: list[Bucket]) -> None:
        """Captures as many as fit. The most useful come first."""
        raise NotImplementedError

    def get(self, bucket: Bucket) -> Graph[Any] | None:
        return self.graphs.get(bucket)

    def _try_capture(self, bucket: Bucket) -> Graph[Any] | None:
        try:
            graph = self._capture(bucket)
        except Exception as error:
            log.warning("No graph for %s, so eager: %s", bucket, first_line(error))
            return None
        self.captures += 1
        return graph

    def _keep(self, bucket: Bucket, graph: Graph[Any] | None) -> bool:
        if graph is not None:
            self.graphs[bucket] = graph
            self.nbytes += graph.nbytes
        return graph is not None


class SharedGraphs(GraphStore):
    """They share one pool, which the largest sizes, and which shrinks only when the last one goes.

    So evicting one would free nothing, and could make no room for one that did not fit at start.
    """

    def fill(self, buckets: list[Bucket]) -> None:
        wanted = sorted(buckets, reverse=True)
        while misfit := self._first_misfit(wanted):
            wanted.remove(misfit)
            self.graphs.clear()
            self.nbytes = 0

    def _first_misfit(self, buckets: list[Bucket]) -> Bucket | None:
        for bucket in with_progress(buckets, "Capturing graphs", "shape", delay=1):
            if not self._keep(bucket, self._try_capture(bucket)):
                return bucket  # A failed capture may have left its memory in the pool.
            if self.nbytes > self._budget:
                return buckets[0]
        return None


class SeparateGraphs(GraphStore):
    """Each owns its memory. One that is missing is captured once it is worth the room."""

    def __init__(self, capture: Callable[[Bucket], Graph[Any]], budget: float) -> None:
        super().__init__(capture, budget)
        self._sizes: dict[Bucket, int] = {}
        self._failed: set[Bucket] = set()
        self._demand: Counter[Bucket] = Counter()
        self._batches = 0

    def fill(self, buckets: list[Bucket]) -> None:
        for bucket in with_progress(buckets, "Capturing graphs", "shape", delay=1):
            self._admit(bucket)

    def get(self, bucket: Bucket) -> Graph[Any] | None:
        self._batches += 1
        if self._batches % _HALF_LIFE == 0:
            self._demand = Counter({each: uses // 2 for each, uses in self._demand.items()})
        self._demand[bucket] += 1
        if bucket not in self.graphs and bucket not in self._failed:
            self._admit(bucket)
        return self.graphs.get(bucket)

    def _admit(self, bucket: Bucket) -> None:
        if not self._make_room(bucket):
            return
        if (graph := self._try_capture(bucket)) is None:
            self._failed.add(bucket)
            return
        self._sizes[bucket] = graph.nbytes
        if self._make_room(bucket):
            self._keep(bucket, graph)

    def _least_size(self, bucket: Bucket) -> int:
        """Only a capture tells the size, but it is no less than that of a smaller shape."""
        if bucket in self._sizes:
            return self._sizes[bucket]
        return max((size for b, size in self._sizes.items() if bucket.contains(b)), default=0)

    def _make_room(self, bucket: Bucket) -> bool:
        """Evicts the graphs with the fewest uses per byte, if this one has far more than they."""
        excess = self.nbytes + self._least_size(bucket) - self._budget
        victims = []
        for each in sorted(self.graphs, key=self._uses_per_byte):
            if excess <= 0:
                break
            victims.append(each)
            excess -= self.graphs[each].nbytes
        lost_uses = sum(self._demand[victim] for victim in victims)
        # The margin keeps two graphs from evicting each other, at the price of a capture each time.
        if excess > 0 or (victims and self._demand[bucket] <= 2 * lost_uses + 1):
            return False
        for victim in victims:
            self.nbytes -= self.graphs.pop(victim).nbytes
            self.evictions += 1
        return True

    def _uses_per_byte(self, bucket: Bucket) -> float:
        return (self._demand[bucket] + 1) / (self.graphs[bucket].nbytes + 1)
