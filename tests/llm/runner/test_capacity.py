import math
from dataclasses import astuple

import pytest

from llm.errors import LoadError
from llm.runner.capacity import context_length, plan_capacity, slot_ceiling
from llm.settings import EngineSettings
from tests.support.simulation import LAYOUTS


def plan(slots=2, context=8192, free=10**9, layout="paged", **settings):
    capacity = plan_capacity(
        EngineSettings(**settings),
        LAYOUTS[layout],
        slots=slots,
        context=context,
        free_bytes=free,
        cache_share=0.5,
    )
    return astuple(capacity)


def test_slots_follow_the_hardware_threads():
    assert [slot_ceiling(EngineSettings(), n) for n in (1, 2, 64)] == [16, 32, 256]
    assert slot_ceiling(EngineSettings(max_num_seqs=300), 2) == 300
    assert slot_ceiling(EngineSettings(), 2, is_accelerator=True) == 256


def test_the_default_cache():
    assert plan() == (256, 8192, 10**8)
    assert plan(slots=32) == (2048, 8192, 10**8)
    assert plan(slots=32, free=600_000) == (263, 8192, 60_000)


def test_the_cache_leaves_room_for_the_graphs():
    assert plan(slots=32, free=800_000, graph_memory_bytes=200_000) == (292, 8192, 200_000)
    assert plan(slots=32, free=800_000, enforce_eager=True) == (390, 8192, 0)
    assert plan(slots=32, free=800_000, graph_memory_bytes=-1) == (351, 8192, math.inf)
    with pytest.raises(LoadError, match="graph-memory-bytes"):
        plan(graph_memory_bytes=10**10)


def test_a_small_cache_cuts_the_default_context_with_a_warning(caplog):
    assert plan(kv_cache_memory_bytes=10_500) == (10, 320, 10**8)
    assert "262144" in caplog.text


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


def test_a_window_lets_a_small_cache_serve_the_whole_context():
    settings = {"kv_cache_memory_bytes": 10_500, "max_num_batched_tokens": 64}
    assert plan(layout="window", **settings)[:2] == (10, 8192)


def test_a_recurrent_model_gets_room_for_its_states_and_snapshots():
    state_pages = LAYOUTS["hybrid"].state_pages
    assert plan(slots=32, layout="hybrid")[0] == 2048 + 32 * 6 * state_pages
    with pytest.raises(LoadError, match="holds 0 tokens"):
        plan(layout="hybrid", kv_cache_memory_bytes=2 * state_pages * 1024)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(LoadError, match=r"9000.*8192"):
        context_length(EngineSettings(max_model_len=9000), 4096, 8192)
