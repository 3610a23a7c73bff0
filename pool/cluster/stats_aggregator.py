"""Adds up the stats of a model's replicas."""

import time
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from pool.cluster.replica import Report
from pool.service import Stats

_ENGINE_GAUGES = ("running", "waiting", "pages", "pages_used", "graph_bytes")
_POOL_GAUGES = ("slots_free", "slots_busy", "waiting_for_slot")
# A replica that is silent for this long will not report again.
_FORGET_SECONDS = 600


class StatsAggregator:
    """Sums the replicas' reports. Counters keep lost replicas' counts, so they never fall."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.loads: dict[str, int] = {}  # Replaced at each update, which the router watches for.
        self._latest: dict[str, tuple[float, Counter[str]]] = {}
        self._totals: Counter[str] = Counter()
        self._sample: Stats | None = None

    def update(self, reports: Iterable[Report]) -> None:
        self.reports, now = list(reports), time.monotonic()
        self.loads = {
            r.replica: r.stats.slots_busy + r.stats.waiting_for_slot for r in self.reports
        }
        for report in self.reports:
            counters = _counters(report.stats)
            self._totals += counters - self._latest.get(report.replica, (now, Counter()))[1]
            self._latest[report.replica], self._sample = (now, counters), report.stats
        self._latest = {k: v for k, v in self._latest.items() if now - v[0] < _FORGET_SECONDS}

    @property
    def slots_per_replica(self) -> int:
        return self._sample.pool.slots if self._sample else 0

    def stats(self) -> Stats:
        """Returns the sums, once a replica has reported. `pool` and `facts` are one replica's."""
        assert self._sample
        live = [each.stats for each in self.reports]
        totals, engine = self._totals, self._sample.engine
        counts = {name: totals[name] for name in _counter_names(self._sample)}
        counts |= {
            name: sum(getattr(each.engine, name) for each in live) for name in _ENGINE_GAUGES
        }
        steps = {
            phase: {path: totals[f"{phase} {path}"] for path in paths}
            for phase, paths in engine.steps.items()
        }
        cache_bytes = {
            group: sum(each.engine.cache_bytes.get(group, 0) for each in live)
            for group in engine.cache_bytes
        }
        return replace(
            self._sample,
            engine=replace(engine, steps=steps, cache_bytes=cache_bytes, **counts),
            slots_built=totals["slots_built"],
            replicas=len(live),
            **{name: sum(getattr(each, name) for each in live) for name in _POOL_GAUGES},
        )


def _counter_names(stats: Stats) -> list[str]:
    return [
        name
        for name in stats.engine.__struct_fields__
        if name not in (*_ENGINE_GAUGES, "steps", "cache_bytes")
    ]


def _counters(stats: Stats) -> Counter[str]:
    counters = Counter({name: getattr(stats.engine, name) for name in _counter_names(stats)})
    counters["slots_built"] = stats.slots_built
    for phase, paths in stats.engine.steps.items():
        counters.update({f"{phase} {path}": steps for path, steps in paths.items()})
    return counters
