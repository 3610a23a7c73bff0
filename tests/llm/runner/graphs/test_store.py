from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from llm.runner.graphs.buckets import Bucket
from llm.runner.graphs.store import SeparateGraphs
from tests.support.engine import Harness, job, random_prompt


def store_of(budget, *filled):
    store = SeparateGraphs(lambda bucket: SimpleNamespace(nbytes=bucket.tokens), budget)
    store.fill(list(map(Bucket, filled)))
    return store


def held(store):
    return {bucket.tokens for bucket in store.graphs}


def test_a_shape_larger_than_one_that_did_not_fit_is_never_captured():
    store = store_of(12, 1, 2, 4, 8, 16, 32)
    assert (held(store), store.captures) == ({1, 2, 4}, 4)


def test_the_least_used_graph_makes_way_and_two_do_not_take_turns():
    store = store_of(10, 4, 5)
    for _ in range(2000):
        for tokens in (4, 3, 6):
            store.get(Bucket(tokens))
    assert (held(store), store.evictions, store.captures) == ({4, 3}, 1, 4)


def test_the_graphs_follow_a_load_that_changes():
    store = store_of(5, 4)
    for tokens in [4] * 10_000 + [5] * 1500:
        store.get(Bucket(tokens))
    assert held(store) == {5}


@given(st.integers(0, 60), st.lists(st.integers(1, 30)))
def test_the_budget_holds(budget, requests):
    store = store_of(budget, 1, 2, 4)
    for tokens in requests:
        store.get(Bucket(tokens))
        assert sum(held(store)) == store.nbytes <= budget


def test_a_small_budget_on_the_cpu_changes_no_answer(tiny, caplog):
    request = job(random_prompt(300))
    with Harness(tiny) as harness:
        [expected] = harness.run(request)
    with Harness(tiny, graph_memory_bytes=200_000) as harness:
        assert harness.run(request)[0].same_as(expected)
        assert 0 < harness.engine.stats().graph_bytes <= 200_000
        assert harness.steps("prefill") == {"replay": 0, "bypass": 0, "eager": 1}
        assert harness.steps("decode")["eager"] == 0
    assert "do not fit in graph-memory-bytes (0.2 MiB)" in caplog.text
