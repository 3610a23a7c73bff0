"""Schemas that the grammar only approximates, through each API and its SDK."""

import json

import anthropic
import openai
import pytest

from tests.support.schemas import an_object, as_format, tool
from tests.support.server import user

UNIQUE = an_object(ids={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
VALID, INVALID = '{"ids": [1, 2]}', '{"ids": [1, 1]}'


def saying(server, words, schema=UNIQUE):
    messages = user(server.script(words))
    return {"messages": messages, "response_format": as_format(schema), "max_tokens": 60}


def test_a_valid_answer_passes(scripted):
    choice = scripted.both_ways(**saying(scripted, VALID))
    assert (choice.content, choice.finish_reason) == (VALID, "stop")


def test_an_invalid_answer_is_an_error_that_names_its_keyword(scripted):
    fields = saying(scripted, INVALID)
    error = scripted.chat(**fields).error(400)
    assert "`uniqueItems` fails at $.ids" in error["message"]
    assert (error["code"], error["param"]) == ("invalid_answer", "response_format")
    *chunks, last = map(json.loads, scripted.chat(stream=True, **fields).payloads)
    assert last == {"error": error}
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])


def test_a_cut_reply_and_a_call_are_not_validated(scripted):
    cut = saying(scripted, INVALID) | {"max_tokens": 3}
    assert scripted.both_ways(**cut).finish_reason == "length"
    calling = {"tools": [tool("f")], "tool_choice": "required", "parallel_tool_calls": False}
    calling["reasoning_effort"] = "none"
    choice = scripted.ask(False, **saying(scripted, INVALID), **calling).only
    assert choice.finish_reason == "tool_calls"


def test_responses_validates_unless_strict_refuses(scripted):
    def create(words, **strict):
        text = {"format": {"type": "json_schema", "name": "ids", "schema": UNIQUE} | strict}
        return scripted.client.responses.create(input=scripted.script(words), text=text)

    assert create(VALID).output_text == VALID
    with pytest.raises(openai.BadRequestError, match="`uniqueItems` fails"):
        create(INVALID, strict=False)
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        create(VALID, strict=True)


def test_messages_validates(scripted):
    def create(words):
        return scripted.anthropic.messages.create(
            model="",
            max_tokens=60,
            messages=user(scripted.script(words)),
            output_config={"format": {"type": "json_schema", "schema": UNIQUE}},
        )

    assert create(VALID).content[0].text == VALID
    with pytest.raises(anthropic.BadRequestError, match="`uniqueItems` fails"):
        create(INVALID)


def test_a_pattern_that_only_matches_a_declared_key_ends_the_object(scripted):
    schema = an_object(size={"type": "integer"}) | {"patternProperties": {"^size$": {"maximum": 9}}}
    choice = scripted.both_ways(**saying(scripted, '{"size": 3, "more": 4}', schema))
    assert json.loads(choice.content) == {"size": 3}


def test_a_dead_end_is_a_400(tiny_server):
    error = tiny_server.chat(guided_grammar='start: "a" NONE\nNONE: /b+/ & /b*c/').error(400)
    assert error["code"] == "grammar_dead_end"
