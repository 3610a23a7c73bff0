import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.wire.responses.items import Item, read_items
from app.wire.responses.store import ResponseStore
from llm.errors import RequestError

LIMIT = 10_000


def put(store, scope, name, size=1000):
    items = [Item("message", role="user", content="a" * size)]
    return store.shelf(scope).put(items, {"id": name, "output": []})


def test_the_least_recently_used_of_the_fullest_shelf_makes_way():
    store = ResponseStore(lambda: LIMIT)
    put(store, "quiet", "old")
    put(store, "busy", "used")
    for number in range(50):
        put(store, "busy", str(number))
        assert store.shelf("busy").body("used")
    put(store, "busy", "huge", LIMIT)
    kept = {name for name in ("0", "49", "huge", "old") if store.shelf("busy").body(name)}
    assert kept == {"49"}
    assert store.shelf("quiet").body("old")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2 * LIMIT)), max_size=30))
def test_what_is_kept_stays_within_the_limit(entries):
    store = ResponseStore(lambda: LIMIT)
    for number, (scope, size) in enumerate(entries):
        put(store, scope, str(number), size)
    kept = (size for n, (scope, size) in enumerate(entries) if store.shelf(scope).body(str(n)))
    assert sum(kept) <= LIMIT


def test_put_says_whether_it_kept_and_a_lower_limit_holds_at_once():
    store = ResponseStore(lambda: LIMIT)
    assert put(store, "a", "small")
    assert not put(store, "a", "huge", LIMIT)
    store.limit = lambda: 0
    assert not store.shelf("a").body("small")


def test_references_cannot_multiply_an_item_past_a_prompts_limit():
    long = Item("message", role="assistant", content="a" * 100_000)
    with pytest.raises(RequestError, match="A prompt may have"):
        list(read_items([Item(id="a")] * 2000, lambda *_: long))
