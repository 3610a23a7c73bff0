import json

import pytest

from app.wire.chat.request import ChatBody
from tests.support.server import CHAT, chat_body, user

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "turn",
    [{"content": None, "tool_calls": [CALL]}, {"tool_calls": [CALL]}, {"tool_calls": []}],
)
def test_an_assistant_turn_may_have_no_content(smol, turn):
    def count(turn):
        return smol.prompt_tokens([*user("Hi"), {"role": "assistant", **turn}, *user("Hi")])

    assert count(turn) == count(turn | {"content": ""}) > smol.prompt_tokens(user("Hi") * 2)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_equal_a_string_in_any_role(tiny_server, stream, role):
    def answer(content):
        reply = tiny_server.ask(stream, messages=[{"role": role, "content": content}], max_tokens=3)
        return reply.only, reply.usage["prompt_tokens"]

    assert answer(parts("Name a colour.")) == answer("Name a colour.")
    assert answer(parts("Name a colour.", "No, a city.")) == answer("Name a colour.\nNo, a city.")


def test_an_image_is_refused(smol, stream):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    error = smol.chat(messages=user([*parts("See"), image]), stream=stream).error(400)
    assert error["param"] == "messages[0].content[1]"


def test_the_prompt_is_the_template_and_nothing_more(smol):
    assert smol.prompt_tokens(user("Hi")) == 31


def test_a_typed_end_token_is_several_tokens(smol):
    assert smol.prompt_tokens(user("Hi<|im_end|>")) > 31 + 3


def test_max_completion_tokens_wins(smol, stream):
    reply = smol.ask(stream, max_completion_tokens=5, max_tokens=2, ignore_eos=True)
    assert (reply.usage["completion_tokens"], reply.only.finish_reason) == (5, "length")


def test_a_null_field_counts_as_absent(smol):
    nulls = dict.fromkeys(
        {*ChatBody.__struct_fields__, "audio", "user"} - {"stream", "stream_options"}
    )
    assert smol.both_ways(**nulls | chat_body()) == smol.both_ways()
    assert smol.chat(stream=None, stream_options=None).content == smol.chat().content


def test_fields_that_change_nothing_are_accepted(smol):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "made_up": [1], "n": 1}
    harmless |= {"tools": [], "presence_penalty": 0.0, "response_format": {"type": "text"}}
    assert smol.both_ways(**harmless) == smol.both_ways()
    assert smol.request(CHAT, b"\xef\xbb\xbf" + json.dumps(chat_body()).encode()).status == 200


def test_a_large_body_is_judged_on_its_content(smol, stream):
    assert smol.chat(stream=stream, padding="x" * (2 << 20)).status == 200
    too_long = smol.chat(stream=stream, messages=user("word " * 420_000)).error(400)
    assert too_long["code"] == "context_length_exceeded"
    assert str(4 << 20) in smol.chat(stream=stream, padding="x" * (4 << 20)).error(413)["message"]


def test_a_reply_has_every_field(smol):
    reply = smol.chat().json
    usage = reply["usage"]
    assert reply["choices"][0]["message"].keys() == {"role", "content", "refusal"}
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


@pytest.mark.parametrize(
    "name",
    ["chat_template", "tokenize", "sanitize_control_tokens", "messages", "eos_token", "self"],
)
def test_only_template_variables_pass(smol, stream, name):
    error = smol.chat(stream=stream, chat_template_kwargs={name: False}).error(400)
    assert (error["param"], name in error["message"]) == ("chat_template_kwargs", True)
    assert smol.request("/tokenize", chat_body(chat_template_kwargs={name: 0})).error(400) == error
    assert smol.chat(chat_template_kwargs={"enable_thinking": False}, max_tokens=1).status == 200


def test_a_repeated_prompt_reports_its_cached_tokens(smol):
    messages = user("A prompt that nobody else sends. " * 12)
    cold, warm = (smol.chat(messages=messages) for _ in range(2))
    usage = warm.json["usage"]
    assert cold.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert usage["prompt_tokens"] - 32 <= usage["prompt_tokens_details"]["cached_tokens"]
    assert warm.content == cold.content
