import math

import pytest
from llm.engine.capacity import Capacity, context_length, plan_capacity, row_ceiling

from llm.errors import LoadError
from llm.settings import EngineSettings


def plan(slots=2, context=8192, free=10**9, **settings):
    return plan_capacity(EngineSettings(**settings), rows, context, 1000, free, 0.5)


def test_rows_follow_the_hardware_threads():
    assert [row_ceiling(EngineSettings(), n) for n in (1, 2, 64)] == [16, 32, 256]
    assert row_ceiling(EngineSettings(max_num_seqs=300), 2) == 300
    assert row_ceiling(EngineSettings(), 2, on_card=True) == 256


def test_the_default_cache():
    assert plan() == Capacity(256, 8192, 10**8)
    assert plan(slots=32) == Capacity(2048, 8192, 10**8)
    assert plan(slots=32, free=600_000) == Capacity(270, 8192, 60_000)


def test_the_cache_leaves_room_for_the_graphs():
    assert plan(slots=32, free=800_000, graph_memory_bytes=200_000) == Capacity(300, 8192, 200_000)
    assert plan(slots=32, free=800_000, enforce_eager=True) == Capacity(400, 8192, 0)
    assert plan(slots=32, free=800_000, graph_memory_bytes=-1) == Capacity(360, 8192, math.inf)
    with pytest.raises(LoadError, match="graph-memory-bytes"):
        plan(graph_memory_bytes=10**10)


def test_a_small_cache_cuts_the_default_context_with_a_warning(caplog):
    assert plan(kv_cache_memory_bytes=10_500) == Capacity(10, 320, 10**8)
    assert "256000" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_memory_bytes": 10_000, "max_model_len": 8192},
        {"kv_cache_memory_bytes": 999},
        {"kv_cache_memory_bytes": 10**10},
    ],
)
def test_a_cache_that_cannot_work_is_refused(settings):
    with pytest.raises(LoadError, match="kv-cache-memory-bytes"):
        plan(**settings)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(LoadError, match=r"9000.*8192"):
        context_length(EngineSettings(max_model_len=9000), 8192)
