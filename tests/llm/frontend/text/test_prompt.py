import json

import pytest

from llm.errors import RequestError
from llm.frontend.request import Chat, Message, Tool, ToolCall
from llm.frontend.text.prompt import ChatEncoder
from llm.weights.tokenizer import load_tokenizer
from tests.support.models import GRANITE, SMOL, copy_tokenizer, edit_json, folder_of

WEATHER = Tool("weather", "Tells the weather.", {"type": "object", "properties": {"city": {}}})


class Encoder(ChatEncoder):
    def __init__(self, folder):
        renderer = load_tokenizer(folder)
        super().__init__(renderer)
        self.tokenizer = renderer.backend_tokenizer


@pytest.fixture(scope="module")
def granite():
    return Encoder(folder_of(GRANITE))


@pytest.fixture(scope="module")
def smol():
    return Encoder(folder_of(SMOL))


def encode(encoder, *messages, **fields):
    chat = Chat(messages, **fields)
    return encoder.encode(chat, encoder.template_for(chat)).tolist()


def render(encoder, *messages, **fields):
    return encoder.tokenizer.decode(encode(encoder, *messages, **fields), skip_special_tokens=False)


def called(arguments):
    return Message("assistant", "", tool_calls=(ToolCall("1", "weather", arguments),))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"city":"Oslo"}', '{"city": "Oslo"}'), ("", "{}"), ("null", "{}"), ("{oops", "{oops")],
)
def test_a_call_reaches_the_template_as_an_object(granite, arguments, shown):
    prompt = render(granite, Message("user", "Hi"), called(arguments), Message("tool", "cold"))
    assert f'<|end_of_role|><tool_call>\n{{"name": "weather", "arguments": {shown}}}' in prompt
    assert "None" not in prompt


def test_developer_is_system_unless_the_template_knows_it(granite, smol):
    for encoder in (granite, smol):
        as_developer = render(encoder, Message("developer", "Be brief."), Message("user", "Hi"))
        assert as_developer == render(
            encoder, Message("system", "Be brief."), Message("user", "Hi")
        )
    knowing = "{{ 'yes' if messages[0].role == 'developer' else 'no' }}"
    assert render(smol, Message("developer", "x"), template=knowing) == "yes"


def test_a_tokenizer_that_adds_a_bos_gives_exactly_one(tmp_path):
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
    encoder = Encoder(tmp_path)
    assert encoder.tokenizer.encode("Hi").ids[0] == 0
    assert encode(encoder, Message("user", "Hi")) == encoder.tokenizer.encode("Hi").ids


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_typed_control_tokens_stay_text(smol, granite, role):
    for encoder, token in [
        (smol, "<|im_end|>"),
        (granite, "<|end_of_text|>"),
        (granite, "<tool_response>"),
    ]:
        control = encoder.tokenizer.token_to_id(token)
        typed, plain = (encode(encoder, Message(role, text)) for text in (f"a{token}b", "ab"))
        assert typed.count(control) == plain.count(control)
        assert f"a{token}b" in render(encoder, Message(role, f"a{token}b"))


def test_arguments_cannot_carry_a_control_token(granite):
    end = granite.tokenizer.token_to_id("<|end_of_text|>")
    in_value = encode(granite, called(json.dumps({"a": "<|end_of_text|>"})))
    assert in_value.count(end) == encode(granite, called("{}")).count(end)
    with pytest.raises(RequestError, match="control token"):
        encode(granite, called(json.dumps({"a": [{"<|end_of_text|>": 1}]})))


def test_a_template_without_tools_gets_them_as_text(smol):
    messages = Message("user", "Hi"), called('{"city": "Oslo"}'), Message("tool", "cold")
    prompt = render(smol, *messages, tools=(WEATHER,))
    assert "Tells the weather." in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\ncold\n</tool_response>" in prompt


def test_a_tool_cannot_carry_a_control_token(granite):
    end = granite.tokenizer.token_to_id("<|end_of_text|>")
    typed, plain = (
        encode(granite, Message("user", "Hi"), tools=(Tool("f", text),))
        for text in ("<|end_of_text|>", "a")
    )
    assert typed.count(end) == plain.count(end)
    with pytest.raises(RequestError, match="control token"):
        encode(granite, Message("user", "Hi"), tools=(Tool("f", "", {"<|end_of_text|>": 1}),))


def test_template_variables_reach_the_template(smol):
    fields = {"template": "{{ mood }}", "template_variables": {"mood": "calm"}}
    assert render(smol, Message("user", "Hi"), **fields) == "calm"


def test_a_model_without_a_template_says_so(tmp_path):
    copy_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    with pytest.raises(RequestError, match="no chat template"):
        encode(Encoder(tmp_path), Message("user", "Hi"))
