import pytest

from app.wire.tool_results import in_call_order
from llm.errors import RequestError
from llm.frontend.request import Message, ToolCall


def ordered(calls, results):
    reply = Message("assistant", "", tool_calls=tuple(ToolCall(each, "f", "{}") for each in calls))
    answers = [Message("tool", str(n), tool_call_id=each) for n, each in enumerate(results)]
    return "".join(each.content for each in in_call_order([reply, *answers] * 2, "messages"))


@pytest.mark.parametrize(
    ("calls", "results", "order"),
    [
        ("abc", "cab", "120"),
        ("abc", "ca", "10"),
        ("ab", [None, None], "01"),
        ("aa", "aa", "01"),
        (["", ""], "ba", "01"),
        ("a", "x", "0"),
        ("", "x", "0"),
    ],
)
def test_results_follow_their_calls_where_the_ids_tell(calls, results, order):
    assert ordered(calls, results) == order * 2


@pytest.mark.parametrize("stray", ["x", None])
def test_a_result_that_cannot_be_placed_is_refused(stray):
    with pytest.raises(RequestError, match=f"the id {stray!r}"):
        ordered("ab", ["b", stray])
