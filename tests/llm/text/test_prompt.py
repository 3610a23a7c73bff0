import json

import pytest

from llm.errors import RequestError
from llm.request import Message, Request, ToolCall
from llm.text.prompt import PromptEncoder
from tests.support.models import GRANITE, SMOL, copy_tokenizer, edit_json, folder_of


@pytest.fixture(scope="module")
def granite():
    return PromptEncoder(folder_of(GRANITE))


@pytest.fixture(scope="module")
def smol():
    return PromptEncoder(folder_of(SMOL))


def encode(encoder, *messages, **fields):
    return encoder.encode(Request(messages=messages, **fields))


def render(encoder, *messages, **fields):
    return encoder.tokenizer.decode(encode(encoder, *messages, **fields), skip_special_tokens=False)


def called(arguments):
    return Message("assistant", "", tool_calls=(ToolCall("1", "weather", arguments),))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"city":"Oslo"}', '{"city": "Oslo"}'), ("", "{}"), ("{oops", "{oops")],
)
def test_r1_a_turn_with_only_a_call_is_kept(granite, arguments, shown):
    prompt = render(granite, Message("user", "Hi"), called(arguments), Message("tool", "cold"))
    assert f'<|end_of_role|><tool_call>\n{{"name": "weather", "arguments": {shown}}}' in prompt
    assert "None" not in prompt


def test_r3_developer_is_system_unless_the_template_knows_it(granite, smol):
    for encoder in (granite, smol):
        as_developer = render(encoder, Message("developer", "Be brief."), Message("user", "Hi"))
        assert as_developer == render(
            encoder, Message("system", "Be brief."), Message("user", "Hi")
        )
    knowing = "{{ 'yes' if messages[0].role == 'developer' else 'no' }}"
    assert render(smol, Message("developer", "x"), chat_template=knowing) == "yes"


def test_r4_a_tokenizer_that_adds_a_bos_gives_exactly_one(tmp_path):
    copy_tokenizer(tmp_path)
    bos, text = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"id": "A", "type_id": 0}
    special = {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [bos, {"Sequence": text}],
        "pair": [bos, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<|endoftext|>": special},
    }
    edit_json(tmp_path / "tokenizer.json", post_processor=adds_bos)
    template = "{{ bos_token }}{{ messages[0].content }}"
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<|endoftext|>", chat_template=template)
    encoder = PromptEncoder(tmp_path)
    assert encoder.tokenizer.encode("Hi").ids[0] == 0
    assert encode(encoder, Message("user", "Hi")) == encoder.tokenizer.encode("Hi").ids


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_r5_typed_control_tokens_stay_text(smol, granite, role):
    for encoder, token in [
        (smol, "<|im_end|>"),
        (granite, "<|end_of_text|>"),
        (granite, "<tool_response>"),
    ]:
        control = encoder.tokenizer.token_to_id(token)
        typed, plain = (encode(encoder, Message(role, text)) for text in (f"a{token}b", "ab"))
        assert typed.count(control) == plain.count(control)
        assert f"a{token}b" in render(encoder, Message(role, f"a{token}b"))


def test_r5_nor_can_arguments_carry_one(granite):
    end = granite.tokenizer.token_to_id("<|end_of_text|>")
    in_value = encode(granite, called(json.dumps({"a": "<|end_of_text|>"})))
    assert in_value.count(end) == encode(granite, called("{}")).count(end)
    with pytest.raises(RequestError, match="control token"):
        encode(granite, called(json.dumps({"a": [{"<|end_of_text|>": 1}]})))


def test_template_variables_reach_the_template(smol):
    fields = {"chat_template": "{{ mood }}", "template_variables": {"mood": "calm"}}
    assert render(smol, Message("user", "Hi"), **fields) == "calm"


def test_a_model_without_a_template_says_so(tmp_path):
    copy_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    with pytest.raises(RequestError, match="no chat template"):
        encode(PromptEncoder(tmp_path), Message("user", "Hi"))
