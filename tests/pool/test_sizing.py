import pytest

from llm.errors import LoadError
from pool.sizing import size_pool

OFF = {"OVMS_GRAPH_QUEUE_OFF": "1"}


@pytest.mark.parametrize(
    ("explicit", "environment", "slots", "pooled"),
    [
        (None, {}, 32, True),
        (None, OFF, 32, False),
        (None, {"OVMS_GRAPH_QUEUE_OFF": "0"}, 32, True),
        ("AUTO", OFF, 32, True),
        ("auto", {}, 32, True),
        (4, OFF, 4, True),
        ("32", {}, 32, True),
        (0, {}, 32, False),
        ("-1", {}, 32, False),
    ],
)
def test_the_first_matching_rule_wins(explicit, environment, slots, pooled, caplog):
    size = size_pool(explicit, 32, environment)
    assert (size.slots, size.pooled, caplog.text) == (slots, pooled, "")


def test_a_single_use_hook_turns_the_pool_off_unless_a_size_is_given():
    assert "not declared reusable" in str(size_pool(None, 32, {}, has_single_use_hook=True))
    assert size_pool(4, 32, {}, has_single_use_hook=True).pooled


def test_a_size_above_the_ceiling_warns_and_is_clamped(caplog):
    assert size_pool(33, 32, {}).slots == 32
    assert "33" in caplog.text


@pytest.mark.parametrize("value", [-2, "many", "1.5", "", "1_0"])
def test_anything_else_fails_and_is_named(value):
    with pytest.raises(LoadError, match=repr(value)):
        size_pool(value, 32, {})
