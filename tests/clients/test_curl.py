import json

import pytest

from tests.support.server import user

pytestmark = pytest.mark.clients

CAPITAL = "What is the capital of France?"


@pytest.fixture
def ask(run, server, environment):
    """Returns the whole reply, and the data of each event of the streamed one."""

    def ask(path, key_header, **fields):
        # Like most people who type it, this leaves curl's content type, a form's, in place.
        command = ["curl", "-sSN", "--fail-with-body", server.url + path]
        command += ["-H", key_header.format(**environment), "-d"]
        body = {"model": server.name, "temperature": 0, **fields}
        whole = json.loads(run(*command, json.dumps(body)))
        lines = run(*command, json.dumps(body | {"stream": True})).splitlines()
        return whole, [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]

    return ask


def test_chat_completions(ask):
    key = "Authorization: Bearer {OPENAI_API_KEY}"
    whole, data = ask("/v1/chat/completions", key, messages=user(CAPITAL), max_tokens=32)
    assert data.pop() == "[DONE]"
    text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in data)
    assert "Paris" in text
    assert text == whole["choices"][0]["message"]["content"]


def test_responses(ask):
    key = "Authorization: Bearer {OPENAI_API_KEY}"
    whole, data = ask("/v1/responses", key, input=CAPITAL, max_output_tokens=32)
    events = list(map(json.loads, data))
    assert events[-1]["type"] == "response.completed"
    text = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert "Paris" in text
    assert text == whole["output"][0]["content"][0]["text"]


def test_messages(ask):
    key = "x-api-key: {ANTHROPIC_API_KEY}"
    whole, data = ask("/v1/messages", key, messages=user(CAPITAL), max_tokens=32)
    events = list(map(json.loads, data))
    assert events[-1]["type"] == "message_stop"
    text = "".join(e["delta"]["text"] for e in events if e["type"] == "content_block_delta")
    assert "Paris" in text
    assert text == whole["content"][0]["text"]
