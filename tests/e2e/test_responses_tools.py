"""The Responses API's namespaces, custom tools, tool search and hosted tools."""

import json
import re

import pytest
from openai.types.responses import ResponseItemList

from tests.support import shapes
from tests.support.protocol import read_events
from tests.support.schemas import CITY
from tests.support.server import user

PATH = "/v1/responses"
OSLO = {"city": "Oslo"}
LOOK = {"type": "function", "name": "look", "parameters": CITY}
NOTE = {"type": "custom", "name": "note", "description": "Takes a note."}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
LIST = """
start: "BEGIN" LF entry+ "END"
entry: ("+" | "-") /.*/ LF
%import common.LF
"""


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def with_grammar(syntax, definition):
    return NOTE | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def post(server, **fields):
    reply = server.request(PATH, {"max_output_tokens": 120, "temperature": 0} | fields)
    assert reply.status == 200, reply.text
    return read_events(reply.text) if fields.get("stream") else reply.json


def says(server, words, stream=False, **fields):
    answer = post(server, input=server.script(words), stream=stream, **fields)
    return answer[-1]["response"] if stream else answer


def callees(response):
    return [(item.get("namespace"), item["name"]) for item in response["output"]]


def prompt_size(server, **fields):
    return post(server, max_output_tokens=1, **fields)["usage"]["input_tokens"]


def listed_types(server, response):
    page = server.request(f"{PATH}/{response['id']}/input_items?order=asc").json
    shapes.check_shape(page, ResponseItemList)
    return [item["type"] for item in page["data"]]


def test_a_call_names_its_namespace_apart_even_if_flat_names_collide(scripted, stream):
    tools = [namespace("a", LOOK), namespace("b", LOOK), LOOK | {"name": "a__look"}]
    words = "\n".join(call(name, OSLO) for name in ("a__look", "a__look_2", "b__look"))
    response = says(scripted, words, stream, tools=tools)
    assert callees(response) == [(None, "a__look"), ("a", "look"), ("b", "look")]
    assert [tool["type"] for tool in response["tools"]] == ["namespace", "namespace", "function"]


@pytest.mark.parametrize(
    ("choice", "callee"),
    [
        ({"type": "function", "name": "look", "namespace": "b"}, ("b", "look")),
        ({"type": "function", "name": "look"}, (None, "look")),
        ({"type": "custom", "name": "note"}, ("c", "note")),
        ({"type": "namespace", "name": "b"}, ("b", "look")),
    ],
)
def test_tool_choice_reaches_into_a_namespace(scripted, choice, callee):
    tools = [namespace("a", LOOK), namespace("b", LOOK), namespace("c", NOTE), LOOK]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [choice]}
    for each in (choice, allowed):
        fields = {"tools": tools, "tool_choice": each, "parallel_tool_calls": False}
        assert callees(says(scripted, call("a__look", OSLO), **fields)) == [callee]


def test_a_custom_tools_input_is_raw_and_streams_as_it_is_written(scripted):
    text = 'Say "hi"\n\tto C:\\Users and {all}'
    words = call("note", {"input": text})
    events = post(scripted, input=scripted.script(words), tools=[NOTE], stream=True)
    added, *deltas, done, item_done = events[2:-1]
    [item] = events[-1]["response"]["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "note", text)
    assert (added["item"]["input"], done["input"], item_done["item"]) == ("", text, item)
    assert {event["item_id"] for event in (*deltas, done)} == {item["id"]}
    assert {event["type"] for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert len(deltas) > 5
    assert "".join(event["delta"] for event in deltas) == text
    assert says(scripted, words, tools=[NOTE])["output"][0]["input"] == text


def test_a_cut_custom_call_is_incomplete(scripted, stream):
    words = call("note", {"input": "word " * 50})
    [item] = says(scripted, words, stream, tools=[NOTE], max_output_tokens=30)["output"]
    assert (item["status"], item["input"][:10]) == ("incomplete", "word word ")


@pytest.mark.parametrize(
    ("tool", "valid", "invalid", "language"),
    [
        (with_grammar("regex", r"^\d\d-[ab]$"), "12-b", "x12-bx", r"\d\d-[ab]"),
        (
            with_grammar("lark", LIST),
            'BEGIN\n+a "b"\n-\nEND',
            "BEGIN\n*a\nEND",
            r"(?s)BEGIN\n[+-].*",
        ),
    ],
)
def test_a_custom_tools_grammar_is_enforced(scripted, tool, valid, invalid, language):
    def written(text):
        return says(scripted, call("note", {"input": text}), tools=[tool])["output"][0]["input"]

    assert written(valid) == valid
    assert re.fullmatch(language, written(invalid))


def test_every_way_to_hand_these_calls_on_gives_the_prompt_of_plain_functions(scripted):
    tools = [namespace("a", LOOK, NOTE)]
    question = scripted.script(f"{call('a__look', OSLO)}\n{call('a__note', {'input': 'x y'})}")
    first = post(scripted, input=question, tools=tools)
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done."}
        for item in first["output"]
    ]
    references = [{"id": item["id"]} for item in first["output"]]
    plain = [
        {"type": "function_call", "name": "a__look", "arguments": json.dumps(OSLO)},
        {"type": "function_call", "name": "a__note", "arguments": '{"input": "x y"}'},
        *[{"type": "function_call_output", "output": "Done."}] * 2,
    ]
    second = post(scripted, input=results, previous_response_id=first["id"], tools=tools)
    for items in (first["output"] + results, references + results, plain):
        size = prompt_size(scripted, input=user(question) + items, tools=tools)
        assert size == second["usage"]["input_tokens"]
    assert listed_types(scripted, second) == [
        *("message", "function_call", "custom_tool_call"),
        *("function_call_output", "custom_tool_call_output"),
    ]


def test_a_clients_tool_search_loads_tools_for_later_turns(scripted, stream):
    first = says(scripted, call("tool_search", OSLO), stream, tools=[SEARCH])
    [item] = first["output"]
    assert (item["type"], item["execution"], item["arguments"]) == (
        "tool_search_call",
        "client",
        OSLO,
    )
    found = {
        "type": "tool_search_output",
        "call_id": item["call_id"],
        "tools": [namespace("a", LOOK)],
    }
    fields = {"tools": [SEARCH], "tool_choice": {"type": "function", "name": "look"}}
    second = post(scripted, input=[found], previous_response_id=first["id"], **fields)
    assert callees(second) == [("a", "look")]
    assert listed_types(scripted, second) == ["message", "tool_search_call", "tool_search_output"]


def test_additional_tools_are_offered_and_handed_on(scripted):
    added = {"type": "additional_tools", "role": "developer", "tools": [NOTE, namespace("a", LOOK)]}
    first = post(scripted, input=[added, added, *user(scripted.script(call("a__look", OSLO)))])
    assert callees(first) == [("a", "look")]
    assert listed_types(scripted, first) == ["additional_tools", "additional_tools", "message"]
    assert callees(post(scripted, input="Again.", previous_response_id=first["id"])) == callees(
        first
    )


def test_hosted_tools_are_left_out_and_logged(scripted):
    hosted = [{"type": kind} for kind in ("web_search_preview", "image_generation", "tool_search")]
    response = post(scripted, input="Hi", tools=[*hosted, LOOK], max_output_tokens=1)
    assert [tool["name"] for tool in response["tools"]] == ["look"]
    assert response["usage"]["input_tokens"] == prompt_size(scripted, input="Hi", tools=[LOOK])
    assert "Left out hosted tools: image_generation, tool_search, web_search" in scripted.log


GRAMMAR = "tools[0].format.definition"
TWO_LOOKS = [namespace("a", LOOK), namespace("b", LOOK)]
MANY = [LOOK | {"name": f"f{number}", "parameters": None} for number in range(600)]


@pytest.mark.parametrize(
    ("tools", "choice", "param", "words"),
    [
        ([{"type": "web_search"}], {"type": "web_search"}, "tool_choice.type", "'web_search'"),
        ([{"type": "web_search"}], "required", "tool_choice", "no tool"),
        (TWO_LOOKS, {"type": "function", "name": "look"}, "tool_choice.namespace", "Several"),
        (TWO_LOOKS, {"type": "function", "name": "a__look"}, "tool_choice", "not in tools"),
        ([namespace("a", LOOK, LOOK)], None, "tools", "Two tools"),
        ([namespace("a b", LOOK)], None, "tools[0].name", "letters"),
        ([namespace("a", LOOK | {"name": "?"})], None, "tools[0].tools[0].name", "letters"),
        ([namespace("a", namespace("b"))], None, "tools[0].tools[0].type", "functions"),
        ([namespace("a", *MANY), namespace("b", *MANY)], None, "tools", "1024 tools"),
        ([with_grammar("lark", 'start: "(" start? ")"')], None, GRAMMAR, "start is recursive"),
        ([with_grammar("regex", None)], None, GRAMMAR, "missing"),
        ([with_grammar("regex", "(?=a)a")], None, "tools", "note cannot be enforced"),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused_by_name(scripted, tools, choice, param, words):
    body = {"input": "Hi", "tools": tools, "tool_choice": choice}
    error = scripted.request(PATH, body).error(400)
    assert (error["param"], words in error["message"]) == (param, True)
