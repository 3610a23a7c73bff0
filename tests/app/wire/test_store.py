import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.wire.responses.items import Item, read_items
from app.wire.responses.store import MAX_RECALLED_BYTES, Recall, ResponseStore
from llm.errors import RequestError
from llm.frontend.request import UNREAD_IMAGE
from llm.frontend.value_count import MAX_VALUES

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


def test_an_agents_screenshots_never_end_its_conversation():
    shelf, before, shown = ResponseStore(lambda: 1 << 28).shelf("agent"), [], []
    part = {"type": "input_image", "image_url": "data:," + "A" * (3 << 20)}
    result = msgspec.convert({"type": "function_call_output", "output": [part]}, Item)
    for turn in range(14):
        assert shelf.put([*before, result], {"id": str(turn), "output": []})
        before = Recall(shelf).conversation(str(turn))
        shown.append(sum(isinstance(item.output, list) for item in before))
    assert shown == [1, 2, 3, 4, 5, 2, 3, 4, 5, 2, 3, 4, 5, 2]
    assert [item.output for item in before[:-2]] == [UNREAD_IMAGE] * 12


def test_references_cannot_multiply_an_item_past_a_prompts_limit():
    long = Item("message", role="assistant", content="a" * 100_000)
    with pytest.raises(RequestError, match="A prompt may have"):
        list(read_items([Item(id="a")] * 2000, lambda *_: long))


def test_a_request_reads_no_more_from_the_store_than_a_body_could_bring():
    shelf = ResponseStore(lambda: 1 << 30).shelf("a")
    long = Item("message", role="user", content="a" * (MAX_RECALLED_BYTES // 3))
    wide = Item("tool_search_call", arguments={"a": [0] * (MAX_VALUES // 3)})
    for item, cause in ((long, "bytes of stored items"), (wide, "JSON values")):
        for count in (2, 3):
            shelf.put([item] * count, {"id": f"resp_{count}", "output": []})
        assert len(Recall(shelf).conversation("resp_2")) == 2
        with pytest.raises(RequestError, match=cause):
            Recall(shelf).conversation("resp_3")
        recall = Recall(shelf)
        with pytest.raises(RequestError, match=cause):
            [recall.item("item_2_in0", "input") for _ in range(3)]
