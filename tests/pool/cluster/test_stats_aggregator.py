from llm.engine.stats import EngineStats
from pool.cluster.replica import Report
from pool.cluster.stats_aggregator import StatsAggregator
from pool.service import Stats
from pool.sizing import PoolSize


def report(replica, number):
    """Every count and gauge is `number`."""
    engine = dict.fromkeys(EngineStats.__struct_fields__, number)
    engine["cache_bytes"] = {"paged": number}
    stats = Stats(
        engine=EngineStats(**engine | {"steps": {"decode": {"replay": number}}}),
        facts={},
        max_model_len=100,
        pool=PoolSize(4, True, "AUTO"),
        **dict.fromkeys(["slots_free", "slots_busy", "slots_built", "waiting_for_slot"], number),
    )
    return Report(replica, "version", stats)


def test_gauges_follow_the_living_and_counters_never_fall():
    aggregator = StatsAggregator()
    for reports, gauge, counter in [
        ({"a": 1, "b": 10}, 11, 11),
        ({"a": 2}, 2, 12),  # One is late,
        ({"a": 2, "b": 20}, 22, 22),  # and is not counted twice.
        ({}, 0, 22),
        ({"c": 5}, 5, 27),
    ]:
        aggregator.update(report(*each) for each in reports.items())
        stats = aggregator.stats()
        assert stats.replicas == len(reports)
        assert stats.engine.running == stats.slots_busy == gauge
        assert stats.engine.cache_bytes == {"paged": gauge}
        assert stats.engine.generation_tokens == stats.slots_built == counter
        assert stats.engine.steps == {"decode": {"replay": counter}}
