"""What a client is told about a body that is not valid JSON."""

import json

import pytest

from app.wire.completions.request import decode_completion
from llm.errors import RequestError
from llm.frontend.value_count import PIECE_BYTES


def refusal(body):
    with pytest.raises(RequestError) as caught:
        decode_completion(body)
    return str(caught.value)


@pytest.mark.parametrize("padding", [0, PIECE_BYTES])
@pytest.mark.parametrize("half", [0xD83D, 0xDE00])
@pytest.mark.parametrize("rest", ["", "a", "\n", "abc", "abcd", " and more", "é"])
def test_a_lone_surrogate_is_named_wherever_it_stands(padding, half, rest):
    body = json.dumps({"prompt": "a" * padding + chr(half) + rest}).encode()
    assert "lone surrogate" in refusal(body)


@pytest.mark.parametrize("text", [rb'\ud83d\ude00"', rb"\ud83d\ude", rb'\\ud83d"', rb"\ud83d"])
def test_a_body_that_is_cut_short_is_not_blamed_on_a_surrogate(text):
    assert "truncated" in refusal(b'{"prompt": "' + text)


@pytest.mark.parametrize("field", [b"prompt", b"unknown"])
def test_a_short_escape_is_not_blamed_on_a_surrogate(field):
    assert "surrogate" not in refusal(b'{"%s": "\\u12", "prompt": "a"}' % field)
