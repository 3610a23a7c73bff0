import json
from pathlib import Path

import jsonschema
import pytest

from app.wire.chat_request import ChatBody
from tests.support.server import CHAT, chat_body, user

SPEC = Path(__file__).parents[3] / "shared/spec/openai.json"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "turn",
    [{"content": None, "tool_calls": [CALL]}, {"tool_calls": [CALL]}, {"tool_calls": []}],
)
def test_r1_an_assistant_turn_without_content(smol, turn):
    def count(turn):
        return smol.prompt_tokens([*user("Hi"), {"role": "assistant", **turn}, *user("Hi")])

    assert count(turn) == count({"content": ""}) > smol.prompt_tokens(user("Hi") * 2)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_r2_text_parts_in_any_role(smol, role):
    def answer(content):
        reply = smol.chat(messages=[{"role": role, "content": content}], max_tokens=3)
        return reply.content, reply.json["usage"]["prompt_tokens"]

    assert answer(parts("Name a colour.")) == answer("Name a colour.")
    assert answer(parts("Name a colour.", "No, a city.")) == answer("Name a colour.\nNo, a city.")


def test_r2_an_image_is_refused(smol, stream):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    error = smol.chat(messages=user([*parts("See"), image]), stream=stream).error(400)
    assert error["param"] == "messages[0].content[1]"


def test_r4_the_prompt_is_the_template_and_nothing_more(smol):
    assert smol.prompt_tokens(user("Hi")) == 31


def test_r5_a_typed_end_token_is_several_tokens(smol):
    assert smol.prompt_tokens(user("Hi<|im_end|>")) > 31 + 3


def test_r6_max_completion_tokens_wins(smol):
    reply = smol.chat(max_completion_tokens=5, max_tokens=2, ignore_eos=True).json
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        5,
        "length",
    )


def test_r8_null_is_absent(smol):
    optional = [*ChatBody.__struct_fields__, "n", "tools", "logprobs", "response_format", "user"]
    assert smol.request(CHAT, dict.fromkeys(optional) | chat_body()).content == smol.chat().content


def test_r9_fields_that_change_nothing_are_accepted(smol):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "made_up": [1], "n": 1}
    harmless |= {"tools": [], "presence_penalty": 0.0, "response_format": {"type": "text"}}
    assert smol.chat(**harmless).content == smol.chat().content
    assert smol.request(CHAT, b"\xef\xbb\xbf" + json.dumps(chat_body()).encode()).status == 200


def test_r10_a_large_body_is_judged_on_its_content(smol):
    assert smol.chat(padding="x" * (2 << 20)).status == 200
    too_long = smol.chat(messages=user("word " * 420_000)).error(400)
    assert too_long["code"] == "context_length_exceeded"
    assert str(4 << 20) in smol.chat(padding="x" * (4 << 20)).error(413)["message"]


def test_r11_a_reply_has_every_field(smol):
    reply = smol.chat().json
    usage = reply["usage"]
    assert reply["choices"][0]["message"].keys() == {"role", "content", "refusal"}
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


@pytest.mark.skipif(not SPEC.exists(), reason="OpenAI's schemas are not beside the project")
def test_r11_replies_follow_openais_schemas(smol):
    def validate(instance, name):
        schema = json.loads(SPEC.read_text()) | {"$ref": f"#/$defs/{name}"}
        jsonschema.Draft202012Validator(schema).validate(instance)

    validate(smol.chat().json, "CreateChatCompletionResponse")
    for chunk in smol.chat(
        stream=True, stream_options={"include_usage": True}, max_tokens=1
    ).chunks:
        validate(chunk, "CreateChatCompletionStreamResponse")
    validate(smol.request("/v1/models").json["data"][0], "Model")


@pytest.mark.parametrize(
    "name",
    ["chat_template", "tokenize", "sanitize_control_tokens", "messages", "eos_token", "self"],
)
def test_r12_only_template_variables_pass(smol, name):
    error = smol.chat(chat_template_kwargs={name: False}).error(400)
    assert (error["param"], name in error["message"]) == ("chat_template_kwargs", True)
    assert smol.chat(chat_template_kwargs={"enable_thinking": False}, max_tokens=1).status == 200


def test_cached_tokens(smol):
    messages = user("A prompt that nobody else sends. " * 12)
    cold, warm = (smol.chat(messages=messages) for _ in range(2))
    usage = warm.json["usage"]
    assert cold.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert usage["prompt_tokens"] - 32 <= usage["prompt_tokens_details"]["cached_tokens"]
    assert warm.content == cold.content


def test_a_seed_repeats_and_no_seed_does_not(smol):
    def answers(*seeds):
        return {smol.chat(temperature=2, seed=seed, ignore_eos=True).content for seed in seeds}

    assert len(answers(-7, -7)) == 1
    assert len(answers(1, 2)) == len(answers(None, None)) == 2


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-6}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_filters_are_greedy(smol, fields):
    wide = {"temperature": 2, "top_k": 10**20}
    assert smol.chat(**wide | fields).content == smol.chat().content


def test_logit_bias_forces_a_token(smol, tokenizer):
    [token] = tokenizer.encode(" cat")
    assert smol.chat(logit_bias={token: 100}, temperature=1, max_tokens=3).content == " cat" * 3
