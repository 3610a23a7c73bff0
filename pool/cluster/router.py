"""Sends a request to the replica that has its prefix, unless that one is much busier."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from pool.cluster.prefixes import Mark, PrefixTable
from pool.cluster.stats_aggregator import StatsAggregator

_SAMPLE = 8
_SLACK, _RATIO = 4, 1.5
_UNCONFIRMED_SECONDS = 5
# Serve asks a replica for its queue length under a short deadline, which doubles with each try.
_TRIES = 4


@dataclass
class Route:
    marks: list[Mark]
    aggregator: StatsAggregator
    tried: list[str] = field(default_factory=list)  # The replicas that the request was sent to.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as an empty object: Serve sends it on to the replica, which does not need it."""
        return object, ()


def is_much_busier(load: int, least: int, slots: int) -> bool:
    return load > least * _RATIO + _SLACK or least < slots <= load


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._table = PrefixTable()
        self._reported: dict[str, int] = {}
        # Serve counts a request only once it is sent, so a burst would all see the same loads.
        self._unconfirmed: dict[str, tuple[str, float]] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        route: Route = pending_request.args[1]
        by_name = {each.replica_id.unique_id: each for each in candidate_replicas}
        if route.aggregator.loads is not self._reported:
            # Serve would never learn that other frontends' requests have ended.
            self._reported = route.aggregator.loads
            for name in by_name.keys() & self._reported:
                self.replica_queue_len_cache.update(by_name[name].replica_id, self._reported[name])
        awake = {name: each for name, each in by_name.items() if name in self._reported}
        untried = {name: each for name, each in awake.items() if name not in route.tried}
        chosen = self._choose(route, untried or awake or by_name)
        self._unconfirmed[pending_request.metadata.internal_request_id] = chosen, time.monotonic()
        return [*[[by_name[chosen]]] * _TRIES, candidate_replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        self._unconfirmed.pop(pending_request.metadata.internal_request_id, None)
        route: Route = pending_request.args[1]
        route.tried.append(replica_id.unique_id)
        self._table.note(route.marks, replica_id.unique_id)

    def _choose(self, route: Route, replicas: dict[str, RunningReplica]) -> str:
        since = time.monotonic() - _UNCONFIRMED_SECONDS
        self._unconfirmed = {
            key: each for key, each in self._unconfirmed.items() if each[1] > since
        }
        coming = Counter(name for name, _ in self._unconfirmed.values())

        def load(name: str) -> int:
            return coming[name] + (self.replica_queue_len_cache.get(replicas[name].replica_id) or 0)

        idlest = min(random.sample(list(replicas), min(_SAMPLE, len(replicas))), key=load)
        for holders in self._table.holders(route.marks):
            holder = min(filter(replicas.__contains__, holders), key=load, default=None)
            if holder and not is_much_busier(
                load(holder), load(idlest), route.aggregator.slots_per_replica
            ):
                return holder
        return idlest
