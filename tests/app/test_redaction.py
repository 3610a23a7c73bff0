import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.http.redaction import redacted
from app.wire.chat.request import decode_chat
from app.wire.tools import refuse_tool_type
from llm.errors import RequestError


def reason_of(refuse, *arguments):
    with pytest.raises(RequestError) as caught:
        refuse(*arguments)
    return redacted(str(caught.value), caught.value.param)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b'{"temperature": -1}', "Invalid temperature: Expected `float` >= 0.0"),
        (b'{"messages": 1}', "Invalid messages: Expected `array`, got `int`"),
        (b"{}", "Invalid messages: Object missing required field `messages`"),
        (b"private", "The body is not valid JSON: [...]"),
    ],
)
def test_a_reason_keeps_the_servers_words_and_the_fields_name(body, reason):
    assert reason_of(decode_chat, body) == reason


@given(st.text())
def test_a_reason_is_the_same_whatever_the_client_wrote(value):
    assert reason_of(refuse_tool_type, value, "tools[0].type") == (
        "The tool type [...] is not supported, only functions that the client runs."
    )


def test_a_message_from_elsewhere_is_left_out_whole():
    assert redacted("my card is 4111 1111 1111 1111", None) == "[...]"
    assert redacted("4111111111111111", None) == "[...]"
