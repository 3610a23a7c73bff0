import re

import openai
import pytest

from tests.support.server import CHAT, user


def test_an_unknown_route_or_method_gets_a_json_error(smol):
    smol.request("/v1/nothing").error(404)
    wrong_method = smol.request(CHAT)
    wrong_method.error(405)
    assert wrong_method.headers["Allow"] == "POST"


def test_a_prompt_over_the_context_names_both_counts(smol, stream):
    error = smol.chat(messages=user(" word" * 9000), stream=stream).error(400)
    assert error["code"] == "context_length_exceeded"
    assert re.findall(r"\d+", error["message"]) == ["8192", "9030"]


@pytest.mark.parametrize("field", ["content", "name", "reasoning", "tool_call_id"])
def test_a_huge_field_is_refused_before_it_is_tokenized(smol, field):
    message = {"role": "assistant", "content": ""} | {field: "a " * 10**6}
    assert "at least" in smol.chat(messages=[message]).error(400)["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"messages": [{"role": "user", "content": "\xff"}]}',
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "top_p": 1e999}',
        pytest.param(b'{"x": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_broken_json_is_a_400(smol, body):
    smol.request(CHAT, body).error(400)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0]"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"n": 0}, "n"),
        ({"n": 5000}, "n"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"logits_processors": ["os:system"]}, "logits_processors"),
    ],
)
def test_a_bad_field_is_named(smol, stream, fields, param):
    assert smol.chat(stream=stream, **fields).error(400)["param"] == param


@pytest.mark.parametrize(
    "fields",
    [
        {"audio": {"voice": "alloy", "format": "wav"}},
        {"use_beam_search": True},
        {"web_search_options": {}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_not_built_is_refused(smol, fields):
    assert [smol.chat(**fields).error(400)["param"]] == list(fields)


def test_served_models_are_listed_and_others_are_not_found(smol):
    [listed] = smol.client.models.list()
    assert smol.chat(model=listed.id).json["model"] == listed.id
    assert smol.client.models.retrieve(listed.id) == listed
    assert smol.request(f"/v1/models/{listed.id}").json["max_model_len"] == 8192
    assert smol.request("/v1/models/gpt-4").error(404)["code"] == "model_not_found"
    with pytest.raises(openai.NotFoundError) as raised:
        smol.client.chat.completions.create(model="gpt-4", messages=user("Hi"), stream=True)
    assert raised.value.code == "model_not_found"
