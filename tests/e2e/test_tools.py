"""Tool calls from real models."""

import json
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.models import GRANITE
from tests.support.schemas import (
    CITY,
    CLOCK,
    FLAGS,
    TOWARDS_NULL,
    TREE,
    WEATHER,
    an_object,
    as_format,
    named,
    tool,
)
from tests.support.server import user

OFFER = {"tools": [WEATHER, CLOCK], "max_tokens": 100}
ONE_CITY = OFFER | {"messages": user("What is the weather in Oslo?")}
TWO_CITIES = OFFER | {"messages": user("Get the weather in Oslo, and the weather in Lima.")}
HELLO = OFFER | {"messages": user("Hello")}
OSLO, LIMA = (("get_weather", {"city": city}) for city in ("Oslo", "Lima"))


def test_the_manuals_example_runs(granite, capsys):
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text()
    program = manual.partition("```python\n")[2].partition("```")[0]
    served = granite.request("/v1/models").json["data"][0]["id"]
    exec(program.replace("http://127.0.0.1:8000", granite.url).replace(GRANITE, served), {})
    assert "snowing" in capsys.readouterr().out


def test_a_reply_can_hold_parallel_calls(granite):
    choice = granite.both_ways(**TWO_CITIES)
    assert (choice.content, choice.finish_reason) == ("", "tool_calls")
    assert choice.parsed_calls == [OSLO, LIMA]


def test_arguments_stream_as_they_are_generated(granite):
    deltas = [
        chunk["choices"][0]["delta"] for chunk in granite.chat(stream=True, **ONE_CITY).chunks
    ]
    assert sum("tool_calls" in delta for delta in deltas) >= 5


def test_every_tool_choice_is_honoured(granite):
    def names(tool_choice, **fields):
        return [
            name for name, _ in granite.both_ways(tool_choice=tool_choice, **fields).parsed_calls
        ]

    only_clock = {"mode": "required", "tools": [named("get_time")]}
    assert names("required", **HELLO)
    assert names(named("get_weather"), **HELLO) == ["get_weather"]
    assert set(names({"type": "allowed_tools", "allowed_tools": only_clock}, **ONE_CITY)) == {
        "get_time"
    }
    choice = granite.both_ways(tool_choice="none", **ONE_CITY | {"max_tokens": 20})
    assert not choice.calls
    assert "tool_call" not in choice.content


@pytest.mark.parametrize("max_tokens", [3, 14])
def test_a_cut_call_finishes_with_length_and_is_not_content(granite, max_tokens):
    choice = granite.both_ways(**ONE_CITY | {"max_tokens": max_tokens})
    assert (choice.content, choice.finish_reason) == ("", "length")


def test_ignore_eos_and_stop_token_ids_work_beside_tools(granite):
    assert (
        granite.both_ways(ignore_eos=True, **HELLO | {"max_tokens": 30}).finish_reason == "length"
    )
    city = granite.request("/tokenize", {"prompt": "city"}).json["tokens"]
    assert granite.both_ways(stop_token_ids=city, **ONE_CITY).parsed_calls == [OSLO]


def test_an_empty_list_of_tools_leaves_the_prompt_alone(granite):
    assert granite.prompt_tokens(user("Hi"), tools=[]) == granite.prompt_tokens(user("Hi"))


def test_with_tools_and_a_schema_a_reply_is_a_call_or_follows_the_schema(granite):
    schema = an_object(greeting={"type": "string", "maxLength": 30})
    fields = {"response_format": as_format(schema)}
    assert granite.both_ways(**ONE_CITY, **fields).parsed_calls == [OSLO]
    [opener] = granite.request("/tokenize", {"prompt": "<tool_call>"}).json["tokens"]
    answer = granite.both_ways(logit_bias={opener: -100}, **HELLO, **fields)
    jsonschema.validate(json.loads(answer.content), schema)
    assert granite.both_ways(tool_choice="required", **HELLO, **fields).calls


@pytest.mark.parametrize("arguments", ["", "null", "{oops", "[1]", '{"city": "Oslo"}'])
def test_any_arguments_can_be_sent_back(granite, smol, stream, arguments):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "cold"}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, result]
    for server in (granite, smol):
        assert server.ask(stream, messages=messages, tools=[WEATHER], max_tokens=1).only


def test_a_reply_without_a_call_has_no_tool_calls_field(granite):
    assert granite.both_ways(**HELLO).finish_reason == "stop"
    assert "tool_calls" not in granite.chat(**HELLO).json["choices"][0]["message"]


def test_parallel_tool_calls_false_allows_one_call(granite):
    assert granite.both_ways(parallel_tool_calls=False, **TWO_CITIES).parsed_calls == [OSLO]


def test_tools_work_with_a_template_that_lacks_them(smol):
    assert smol.prompt_tokens(user("Hi"), tools=[WEATHER]) > 31 + 40
    [(name, arguments)] = smol.both_ways(tool_choice=named("get_weather"), **ONE_CITY).parsed_calls
    assert name == "get_weather"
    jsonschema.validate(arguments, CITY)


@pytest.mark.parametrize(("name", "schema"), [("tree", TREE), ("flags", FLAGS)])
def test_two_tools_may_share_a_defs_name(tiny_server, name, schema):
    tools = [tool("tree", TREE), tool("flags", FLAGS)]
    choice = tiny_server.both_ways(
        tools=tools, tool_choice=named(name), max_tokens=200, **TOWARDS_NULL
    )
    jsonschema.validate(choice.parsed_calls[0][1], schema)


@pytest.mark.parametrize(
    "keyword",
    [
        {"type": "array", "maxItems": 1, "uniqueItems": True},
        {"type": "string", "pattern": "^(?!a)b$"},
        {"type": "string", "format": "odd"},
        {"not": {"type": "null"}},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "any"},
        {"type": "string", "enum": [1, 2]},
        {"$ref": "other.json"},
        {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    ],
    ids=lambda keyword: list(keyword)[-1],
)
def test_only_a_strict_tool_is_refused_for_a_keyword(tiny_server, stream, keyword):
    schema = an_object(kind={"const": "held"}, value=keyword)
    fields = {"tool_choice": "required", "max_tokens": 40}
    strict = tool("f", schema, strict=True)
    error = tiny_server.chat(stream=stream, tools=[strict], **fields).error(400)
    assert error["message"].startswith("The tool f cannot be enforced")
    arguments = tiny_server.ask(stream, tools=[tool("f", schema)], **fields).only.calls[0][1]
    assert "".join(arguments.split()).startswith(('{"kind":"held"', '{"value":'))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [WEATHER], "tool_choice": named("other")}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("f", input_schema=CITY)]}, "tools[0].function.input_schema"),
        ({"tools": [tool("a\n")]}, "tools[0].function.name"),
        ({"tools": [tool("f", {"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ],
)
def test_a_bad_offer_is_named(smol, stream, fields, param):
    assert smol.chat(stream=stream, **fields).error(400)["param"] == param


class Person(pydantic.BaseModel):
    name: str
    age: int
    pet: Literal["cat", "dog"] | None


class GetWeather(pydantic.BaseModel):
    """Gives the current weather in a city."""

    city: str


def test_the_sdk_parses_a_pydantic_class(granite):
    fields = {"model": granite.name, "temperature": 0, "response_format": Person}
    fields["messages"] = user("Ada is 36 and has a cat. Give her name, age and pet as JSON.")
    expected = Person(name="Ada", age=36, pet="cat")
    assert granite.client.chat.completions.parse(**fields).choices[0].message.parsed == expected
    with granite.client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == expected


def test_the_sdk_runs_a_tool_loop_of_several_turns(granite, stream):
    completions, messages = granite.client.chat.completions, []
    fields = {"model": granite.name, "temperature": 0, "max_tokens": 80}
    fields["tools"] = [openai.pydantic_function_tool(GetWeather, name="get_weather")]

    def reply():
        if stream:
            with completions.stream(messages=messages, **fields) as events:
                completion = events.get_final_completion()
        else:
            completion = completions.parse(messages=messages, **fields)
        messages.append(completion.choices[0].message)
        return messages[-1]

    for city, degrees in (("Oslo", "-7"), ("Lima", "23")):
        messages += user(f"What is the weather in {city}?")
        [call] = reply().tool_calls
        assert call.function.parsed_arguments == GetWeather(city=city)
        result = json.dumps({"celsius": int(degrees)})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert degrees in reply().content
