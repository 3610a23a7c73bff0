"""Each family's calls and reasoning, from random weights that a hook makes say a script."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from llm.frontend.request import Tool
from tests.support.hooks import script
from tests.support.replies import answering, frontend
from tests.support.schemas import CITY, CLOCK, WEATHER, an_object, as_format, named, tool
from tests.support.server import Server, user
from tests.support.templates import (
    ALWAYS_THINKS,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    QWEN,
    SHAPES,
    TAGGED_OSLO,
    TAGGED_TIME,
)

OSLO, TIME = ("get_weather", {"city": "Oslo"}), ("get_time", {})
LLAMA_OSLO = '{"name": "get_weather", "parameters": {"city": "Oslo"}}'
CALLS = {
    "qwen": (QWEN, f"{TAGGED_OSLO}\n{TAGGED_TIME}", [OSLO, TIME]),
    "llama": (LLAMA, LLAMA_OSLO, [OSLO]),
    "llama_tag": (LLAMA, f"<|python_tag|>{LLAMA_OSLO}", [OSLO]),
    "mistral": (
        MISTRAL,
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_time[ARGS]{}',
        [OSLO, TIME],
    ),
    "mistral_list": (
        MISTRAL_LIST,
        '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}}, '
        '{"name": "get_time", "arguments": {}}]',
        [OSLO, TIME],
    ),
}
TOOLS = {"tools": [WEATHER, CLOCK]}
each_format = pytest.mark.parametrize(("template", "text", "calls"), CALLS.values(), ids=CALLS)


@pytest.fixture
def server(scripted):
    return scripted


def saying(server, text, **fields):
    return {"messages": user(server.script(text)), "max_tokens": 90} | fields


def say(server, template, text, **fields):
    return server.both_ways(**saying(server, text, chat_template=template, **fields))


@each_format
@pytest.mark.parametrize(
    "fields",
    [{}, {"tool_choice": "required"}, {"response_format": as_format(an_object(name={}))}],
    ids=["auto", "required", "beside_a_schema"],
)
def test_calls_are_parsed(server, template, text, calls, fields):
    choice = say(server, template, text, **TOOLS, **fields)
    assert (choice.content, choice.parsed_calls, choice.finish_reason) == ("", calls, "tool_calls")


@each_format
def test_under_auto_a_call_is_held_to_the_offer(server, template, text, calls):
    astray = text.replace("Oslo", "Llanfairpwllgwyngyll").replace("get_time", "format_disk")
    name, arguments = say(server, template, astray, **TOOLS).calls[0]
    assert name == "get_weather"
    jsonschema.validate(json.loads(arguments), CITY)
    renamed = say(server, template, text.replace("get_weather", "format_disk"), **TOOLS)
    assert {name for name, _ in renamed.calls} <= {"get_weather", "get_time"}
    assert "format_disk" not in renamed.content


@each_format
def test_none_allows_no_call(server, template, text, calls):
    choice = say(server, template, text, tool_choice="none", **TOOLS)
    assert not choice.calls
    assert not choice.content.startswith(("<tool_call>", '{"name"'))


@each_format
def test_plain_text_and_schemas_stay_content(server, template, text, calls):
    prose = '{a} <tool [TOOL] "name"'
    assert say(server, template, prose, **TOOLS).content == prose
    named = an_object(name={"type": "string"})
    reply = say(server, template, '{"name": "Ada"}', response_format=as_format(named), **TOOLS)
    assert (reply.content, reply.calls) == ('{"name": "Ada"}', [])


@each_format
def test_a_call_goes_back_through_the_template(server, template, text, calls):
    fields = saying(server, text, chat_template=template, **TOOLS)
    message = server.chat(**fields).json["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "cold"}
    body = fields | {"messages": [*fields["messages"], message, result]}
    prompt = server.tokenizer.decode(server.request("/tokenize", body).json["tokens"])
    assert '{"city": "Oslo"}' in prompt


def test_text_may_come_before_a_call_and_stops_spare_the_call(server):
    choice = say(server, QWEN, f"Let me look.\n\n{TAGGED_OSLO}", stop=["Oslo", "}"], **TOOLS)
    assert (choice.content, choice.parsed_calls) == ("Let me look.", [OSLO])


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (QWEN, "<think>\nIt is easy.\n</think>\n\nFour."),
        (ALWAYS_THINKS, "It is easy.\n</think>\n\nFour."),
        (MISTRAL, "[THINK]It is easy.[/THINK]Four."),
    ],
    ids=["qwen", "always_thinks", "mistral"],
)
def test_reasoning_is_split_and_counted(server, template, text):
    choice = say(server, template, text, stop="easy")
    assert (choice.reasoning, choice.content) == ("It is easy.", "Four.")
    usage = server.ask(False, **saying(server, text, chat_template=template)).usage
    thought = server.tokenizer.encode(text.removesuffix("Four.").rstrip())
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len(thought)


def test_a_schema_and_tools_apply_after_the_reasoning(server):
    thought = "<think>\nNot JSON, nor a <tool_cal.\n</think>\n\n"
    choice = say(server, QWEN, thought + '{"city": "Oslo"}', response_format=as_format(CITY))
    assert (choice.reasoning, choice.content) == ("Not JSON, nor a <tool_cal.", '{"city": "Oslo"}')
    for tool_choice in ("auto", "required"):
        choice = say(server, QWEN, thought + TAGGED_OSLO, tool_choice=tool_choice, **TOOLS)
        assert (choice.reasoning[:3], choice.content, choice.parsed_calls) == ("Not", "", [OSLO])


@pytest.mark.parametrize("opening", [["\n", "<think>"], ["<", "think", ">"]], ids=str)
@pytest.mark.parametrize("fields", [{}, {"thinking_token_budget": 50}, {"tool_choice": "required"}])
def test_the_grammar_knows_every_opening_that_the_parser_does(server, opening, fields):
    parts = [*opening, f"Hm.</think>{TAGGED_OSLO}"]
    tokens = [token for part in parts for token in server.tokenizer.encode(part)]
    choice = server.both_ways(messages=user(script(tokens)), max_tokens=90, **TOOLS, **fields)
    assert (choice.reasoning, choice.content, choice.parsed_calls) == ("Hm.", "", [OSLO])


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "( b)+"}], ids=["free", "constrained"])
def test_a_budget_ends_the_reasoning(server, fields):
    choice = say(server, ALWAYS_THINKS, " a a a a b b", thinking_token_budget=3, **fields)
    assert (choice.reasoning, choice.content.strip()) == ("a a a", "b b")


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(server, off):
    body = {"messages": user("Hi")} | off
    prompt = server.tokenizer.decode(server.request("/tokenize", body).json["tokens"])
    assert prompt.endswith("</think>\n\n")
    choice = say(server, ALWAYS_THINKS, " a b c", **off)
    assert (choice.reasoning, choice.content) == ("", "b c")


def test_special_tokens_are_shown_when_asked_for(server):
    words = "a<|python_tag|>b"
    assert say(server, QWEN, words).content == "ab"
    assert say(server, QWEN, words, skip_special_tokens=False).content == words


@pytest.mark.parametrize("shape", ["xml", "key_and_value", "quote_token", "python", "channels"])
def test_a_learnt_syntax_streams_and_goes_back_as_it_came(server, shape):
    template, thought = (
        SHAPES[shape],
        "Hm." if shape in ("xml", "quote_token", "channels") else None,
    )
    tools = [Tool("get_weather", "", CITY)]
    reply = frontend().written(template, tools, answering(OSLO, thought=thought))
    choice = say(server, template, reply, **TOOLS)
    assert (choice.reasoning, choice.parsed_calls) == (thought or "", [OSLO])
    assert (choice.content, choice.finish_reason) == ("", "tool_calls")
    fields = saying(server, reply, chat_template=template, **TOOLS)
    message = server.chat(**fields).json["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "cold"}
    before, after = (
        server.request("/tokenize", fields | {"messages": messages}).json["tokens"]
        for messages in (fields["messages"], [*fields["messages"], message, result])
    )
    written = before + server.tokenizer.encode(reply)
    assert after[: len(written)] == written


def test_a_spent_budget_opens_the_answers_channel(server):
    opening = "<|channel|>analysis<|message|> a a"
    forced = len(server.tokenizer.encode("<|end|><|start|>assistant<|channel|>final<|message|>"))
    choice = say(
        server, SHAPES["channels"], opening + " a" * forced + " b", thinking_token_budget=3
    )
    assert (choice.reasoning, choice.content) == ("a a", " b")


@pytest.mark.parametrize("text", ["see <tool_call> below", "<|im_end|>", "a</tool_call>[ARGS]"])
def test_a_forced_string_may_spell_a_control_token(server, text):
    fields = {"max_tokens": 200, "reasoning_effort": "none"}
    tools = [tool("note", an_object(text={"enum": [text]}), strict=True)]
    choice = server.both_ways(tools=tools, tool_choice=named("note"), **fields)
    assert choice.parsed_calls == [("note", {"text": text})]
    assert server.both_ways(guided_choice=[text], **fields).content == text


def test_a_hook_that_raises_fails_its_own_request_only(server):
    with ThreadPoolExecutor() as threads:
        beside = threads.submit(server.ask, False, **saying(server, " word" * 80))
        assert "logits processor" in server.chat(messages=user("RAISE")).error(500)["message"]
        assert "error" in json.loads(server.chat(messages=user("RAISE"), stream=True).payloads[-1])
        assert beside.result().only.content == " word" * 80
    assert "SystemExit: told to" in server.engine_log


def test_a_hook_that_is_not_reusable_turns_the_pool_off(small):
    with Server(small, "--logits-processor", "tests.support.hooks:counting") as server:
        assert "off (the logits processor is not declared reusable)" in server.log
        assert server.both_ways(max_tokens=3).content == "012"
