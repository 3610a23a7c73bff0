import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import UnavailableError
from llm.frontend.events import Finished, Started, Text, Token, Usage
from pool.cluster.resumption import Resumption


def reply(order, cached=0):
    """Two choices of three tokens, interleaved in this order."""
    streams = [
        iter([*(Token(c, [Text(t)]) for t in "abc"), Finished(c, "length", Usage(9, cached))])
        for c in (0, 1)
    ]
    return [Started(9), *(next(streams[choice]) for choice in order)]


ORDERS = st.permutations([0, 1] * 4)


@given(st.lists(st.tuples(ORDERS, st.integers(0, 9)), max_size=3), ORDERS)
def test_each_event_is_passed_on_once_wherever_the_tries_break(broken, last):
    resumption, passed = Resumption(), []
    for cached, (order, cut) in enumerate([*broken, (last, 9)]):
        resumption.start_try()
        passed += resumption.news(reply(order, cached)[:cut])
    assert passed.pop(0) == Started(9)
    for choice in (0, 1):
        *tokens, end = (event for event in passed if event.choice == choice)
        assert [token.pieces[0].text for token in tokens] == ["a", "b", "c"]
        assert end.reason == "length"


@pytest.mark.parametrize("other", [Token(0, [Text("b")]), Finished(0, "stop", Usage())])
def test_a_try_that_says_something_else_is_an_error(other):
    resumption = Resumption()
    resumption.news([Started(), Token(0, [Text("a")])])
    resumption.start_try()
    with pytest.raises(UnavailableError, match="replica was lost"):
        resumption.news([Started(), other])
