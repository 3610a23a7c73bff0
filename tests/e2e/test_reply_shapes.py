"""The shape checks that every reply goes through can fail, and agree with OpenAI's schemas."""

import json
import os
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest

from tests.support import shapes
from tests.support.protocol import read_events
from tests.support.schemas import CITY, WEATHER
from tests.support.server import CHAT, user
from tests.support.templates import TAGGED_OSLO

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
# A JSON Schema file with the definitions of OpenAI's API under `$defs`.
SCHEMA_FILE = os.environ.get("OPENAI_SCHEMA_FILE")


def ask(server, path, stream):
    """Returns a reply that has as many kinds of content as its protocol allows."""
    question = server.script(f"<think>\nHm.\n</think>\n\nLet me look.\n{TAGGED_OSLO}")
    bodies = {
        CHAT: {
            "messages": user(question),
            "tools": [WEATHER],
            "logprobs": True,
            "top_logprobs": 1,
            "stream_options": {"include_usage": True},
        },
        COMPLETIONS: {"prompt": question, "logprobs": 1},
        RESPONSES: {
            "input": question,
            "tools": [{"type": "function", **WEATHER["function"]}],
            "top_logprobs": 1,
        },
        MESSAGES: {
            "messages": user(question),
            "tools": [{"name": "get_weather", "input_schema": CITY}],
            "thinking": {"type": "adaptive"},
        },
    }
    reply = server.request(path, bodies[path] | {"stream": stream})
    assert reply.status == 200
    return reply


@pytest.mark.parametrize(
    ("path", "right", "wrong", "complaint"),
    [
        (CHAT, '"index":0', '"index":"0"', "valid integer"),
        (CHAT, '"finish_reason":"tool_calls"', '"finish_reason":"calls"', "finish_reason"),
        (CHAT, '"cached_tokens"', '"cache_tokens"', "has no field cache_tokens"),
        (COMPLETIONS, '"text":', '"words":', "Field required"),
        (COMPLETIONS, '"text_offset"', '"offsets"', "has no field offsets"),
        (RESPONSES, '"call_id"', '"tool_id"', "call_id"),
        (RESPONSES, '"status":"completed"', '"status":"done"', "status"),
        (MESSAGES, '"stop_reason":"tool_use"', '"stop_reason":"tool_calls"', "stop_reason"),
        (MESSAGES, '"signature":', '"seal":', "signature"),
    ],
)
def test_a_spoilt_reply_fails_the_check(scripted, stream, path, right, wrong, complaint):
    reply = ask(scripted, path, stream)
    spoilt = reply.text.replace(right, wrong)
    with pytest.raises((AssertionError, ValueError), match=complaint):
        shapes.check_reply("POST", path, 200, reply.headers["Content-Type"], spoilt)


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_spoilt_error_fails_the_check(scripted, path):
    spoilt = scripted.request(path, {}).text.replace('"message"', '"detail"')
    with pytest.raises(ValueError, match="message"):
        shapes.check_reply("POST", path, 400, "application/json", spoilt)


def test_each_of_a_test_servers_clients_runs_the_check(scripted, stream, monkeypatch):
    def refuse(body, sdk_type):
        raise AssertionError("a wrong shape")

    monkeypatch.setattr(shapes, "check_shape", refuse)
    fields = {"model": scripted.name, "messages": user("Hi"), "max_tokens": 1, "stream": stream}
    for send in (
        scripted.chat,
        scripted.client.chat.completions.create,
        scripted.anthropic.messages.create,
    ):
        # An SDK may wrap what its HTTP client raises.
        with pytest.raises((AssertionError, openai.APIError, anthropic.APIError)) as raised:
            send(**fields)
        assert str(raised.value.__cause__ or raised.value) == "a wrong shape"


@pytest.mark.parametrize(
    "fields",
    [
        {"text": {"format": {"type": "text", "name": "a"}}},
        {"text": {"format": {"type": "json_object", "schema": CITY, "strict": True}}},
        {"tool_choice": {"type": "function", "name": "f", "mode": "auto"}},
    ],
    ids=["text", "json_object", "tool_choice"],
)
def test_a_response_repeats_only_the_fields_that_its_types_have(scripted, fields):
    tools = [{"type": "function", "name": "f"}]
    body = {"input": "Hi", "max_output_tokens": 1, "tools": tools} | fields
    [tool] = scripted.request(RESPONSES, body).json["tools"]
    assert tool.keys() == {"type", "name", "description", "parameters", "strict"}


@pytest.mark.skipif(not SCHEMA_FILE, reason="OPENAI_SCHEMA_FILE is not set")
def test_replies_follow_openais_published_schemas(scripted):
    definitions = json.loads(Path(SCHEMA_FILE).read_text())
    failed = scripted.request(RESPONSES, {"input": "RAISE", "stream": True})
    replies = {
        "CreateChatCompletionResponse": [ask(scripted, CHAT, False).json],
        "CreateChatCompletionStreamResponse": ask(scripted, CHAT, True).chunks,
        "CreateCompletionResponse": [ask(scripted, COMPLETIONS, False).json],
        "Response": [ask(scripted, RESPONSES, False).json],
        "ResponseStreamEvent": read_events(ask(scripted, RESPONSES, True).text + failed.text),
        "Model": scripted.request("/v1/models").json["data"],
    }
    for name, instances in replies.items():
        validator = jsonschema.Draft202012Validator(definitions | {"$ref": f"#/$defs/{name}"})
        for instance in instances:
            validator.validate(instance)
