"""The Responses API, from random weights that a hook makes say a script."""

import json

import openai
import pytest
from openai.types.responses import InputTokenCountResponse, ResponseItemList

from tests.support.protocol import read_events, read_response_stream
from tests.support.schemas import CLOCK, WEATHER
from tests.support.server import user
from tests.support.shapes import check_shape
from tests.support.templates import TAGGED_OSLO, TAGGED_TIME

PATH = "/v1/responses"
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
EVERYTHING = f"<think>\nHm.\n</think>\n\nLet me look.\n{TAGGED_OSLO}\n{TAGGED_TIME}"


def respond(server, stream=False, **fields):
    reply = server.request(PATH, {"max_output_tokens": 90, "stream": stream} | fields)
    assert reply.status == 200, reply.text
    return read_response_stream(read_events(reply.text)) if stream else reply.json


def gist(response):
    return [
        (item["name"], json.loads(item["arguments"]))
        if item["type"] == "function_call"
        else (item["type"], item["content"][0]["text"])
        for item in response["output"]
    ]


def test_reasoning_text_and_calls_are_items(scripted, stream):
    response = respond(scripted, stream, input=scripted.script(EVERYTHING), tools=TOOLS)
    assert gist(response) == [
        ("reasoning", "Hm."),
        ("message", "Let me look."),
        ("get_weather", {"city": "Oslo"}),
        ("get_time", {}),
    ]
    assert {response["status"], *(item["status"] for item in response["output"])} == {"completed"}
    assert len({item.get("call_id", item["id"]) for item in response["output"]}) == 4
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    assert scripted.request(f"{PATH}/{response['id']}").json == response


def test_every_way_to_hand_a_conversation_on_gives_chats_prompt(scripted):
    question = scripted.script(EVERYTHING)
    first = respond(scripted, input=question, instructions="Not handed on.", tools=TOOLS)
    calls = first["output"][2:]
    parts = [{"type": "input_text", "text": "cold"}]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        for call, output in zip(calls, [parts, "noon"], strict=True)
    ]
    references = [{"id": item["id"]} for item in first["output"]]
    ways = [
        {"input": results, "previous_response_id": first["id"]},
        {"input": [*user(question), *first["output"], *results]},
        {"input": [*user(question), *references, *results]},
    ]
    shared = {"tools": TOOLS, "instructions": "Be brief.", "max_output_tokens": 1}
    counts = {respond(scripted, **way, **shared)["usage"]["input_tokens"] for way in ways}
    chat = [
        {"role": "system", "content": "Be brief."},
        *user(question),
        {
            "role": "assistant",
            "content": "Let me look.",
            "tool_calls": [{"function": c} for c in calls],
        },
        *({"role": "tool", "content": text} for text in ("cold", "noon")),
    ]
    assert counts == {scripted.prompt_tokens(chat, tools=[WEATHER, CLOCK])}


def test_a_cut_reply_is_incomplete(scripted, stream):
    question = scripted.script(f"Well.{TAGGED_OSLO}")
    response = respond(scripted, stream, input=question, tools=TOOLS, max_output_tokens=20)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_an_empty_reply_is_an_empty_message(scripted, stream):
    assert gist(respond(scripted, stream, input=scripted.script(""))) == [("message", "")]


def test_the_fields_that_steer_a_reply(scripted):
    def say(words, **fields):
        return gist(respond(scripted, input=scripted.script(words), **fields))

    schema = {"type": "json_schema", "name": "a", "schema": {"enum": ["yes"]}}
    assert say('"no"', text={"format": schema}) == [("message", '"yes"')]
    [(_, text)] = say("{no", text={"format": {"type": "json_object"}}, max_output_tokens=2)
    assert (text[0], text != "{no") == ("{", True)
    clock = {"type": "function", "name": "get_time"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [clock]}
    for choice in (clock, allowed):
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        assert say(TAGGED_OSLO, **fields) == [("get_time", {})]
    off = say("<think>\nHm.\n</think>\n\nYes.", reasoning={"effort": "none"})
    assert [kind for kind, _ in off] == ["message"]


def test_logprobs_come_with_the_text(scripted, stream):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = respond(scripted, stream, input=scripted.script("One 😀 two"), **fields)
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert bytes(byte for each in logprobs for byte in each["bytes"]).decode() == "One 😀 two"
    assert {len(each["top_logprobs"]) for each in logprobs} == {2}


def test_what_is_deleted_or_not_stored_is_gone(scripted):
    responses, question = scripted.client.responses, scripted.script("Hi")
    unkept = responses.create(input=question, store=False)
    deleted = responses.create(input=question, metadata={"a": "b"})
    assert responses.retrieve(deleted.id).metadata == {"a": "b"}
    responses.delete(deleted.id)
    for gone in (unkept, deleted):
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                call(gone.id)
        with pytest.raises(openai.BadRequestError, match="is not stored") as raised:
            responses.create(input="And?", previous_response_id=gone.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            responses.create(input=[{"type": "item_reference", "id": gone.output[0].id}])


def test_a_failure_ends_the_stream_and_stores_nothing(scripted):
    events = read_events(scripted.request(PATH, {"input": "RAISE", "stream": True}).text)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert scripted.request(f"{PATH}/{events[-1]['response']['id']}").status == 404
    with pytest.raises(openai.APIError, match="logits processor"):
        list(scripted.client.responses.create(input="RAISE", stream=True))


def input_tokens(server, **fields):
    """Goes around the checks of `server.client`, which take this route for a response's."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.responses.input_tokens.with_raw_response.count(**fields)
    check_shape(json.loads(reply.text), InputTokenCountResponse)
    return reply.parse().input_tokens


def test_input_tokens_counts_what_a_response_would_read(scripted):
    first = respond(scripted, input=scripted.script("Hi"))
    fields = {"input": "And?", "previous_response_id": first["id"], "tools": TOOLS}
    usage = respond(scripted, **fields, instructions="Be kind.")["usage"]
    assert input_tokens(scripted, **fields, instructions="Be kind.") == usage["input_tokens"]
    assert input_tokens(scripted, input="word " * 5000) > 5000


@pytest.mark.parametrize(
    ("verbosity", "instruction"),
    [("low", "Keep your answers brief."), ("high", "Give detailed answers.")],
)
def test_verbosity_becomes_an_instruction(scripted, verbosity, instruction):
    def count(**fields):
        return input_tokens(scripted, input="Hi", **fields)

    text = {"verbosity": verbosity}
    assert count(text=text) == count(instructions=instruction)
    assert count(text=text, instructions="Hm.") == count(instructions=f"Hm.\n\n{instruction}")
    assert count(text={"verbosity": "medium"}) == count()


def test_truncation_drops_the_oldest_turns_that_do_not_fit(scripted):
    old = [*user("word " * 5000), {"role": "assistant", "content": "Yes."}]
    new = {"instructions": "Be kind.", "input": user(scripted.script("Hi"))}
    whole = new | {"input": old + new["input"]}
    assert scripted.request(PATH, whole).error(400)["code"] == "context_length_exceeded"
    response = respond(scripted, **whole, truncation="auto")
    assert (response["truncation"], gist(response)) == ("auto", [("message", "Hi")])
    assert response["usage"]["input_tokens"] == input_tokens(scripted, **new)


def test_input_items_come_in_pages(scripted):
    first = respond(scripted, input=scripted.script("Hi"))
    more = [{"role": "user", "content": str(number), "id": "same"} for number in range(25)]
    name = respond(scripted, input=more, previous_response_id=first["id"])["id"]
    texts = [scripted.script("Hi"), "Hi", *map(str, range(25))]
    listing = scripted.client.responses.input_items.list
    assert [item.content[0].text for item in listing(name, order="asc", limit=2)] == texts
    page = scripted.request(f"{PATH}/{name}/input_items").json
    check_shape(page, ResponseItemList)
    assert [item["content"][0]["text"] for item in page["data"]] == texts[::-1][:20]
    assert (page["first_id"], page["has_more"]) == (page["data"][0]["id"], True)
    last = listing(name, after=page["last_id"])
    assert (len(last.data), last.has_more) == (7, False)
    assert last.data[-2].id == first["output"][0]["id"]
    assert (
        input_tokens(scripted, input=[{"id": last.data[-1].id}]) == first["usage"]["input_tokens"]
    )
    for param, value in [
        ("limit", 0),
        ("limit", 101),
        ("limit", "a"),
        ("order", "up"),
        ("after", "a"),
    ]:
        reply = scripted.request(f"{PATH}/{name}/input_items?{param}={value}")
        assert reply.error(400)["param"] == param


IMAGE = {"type": "input_image", "image_url": "data:,"}


def test_items_that_stand_for_plain_ones_give_the_same_prompt(scripted):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'}
    result = {"type": "function_call_output", "call_id": "1"}
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count the files."},
    ]
    given = [
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "mcp_list_tools", "server_label": "a", "tools": [{"name": "b"}]},
        call | {"arguments": {"a": 1}},
        result | {"output": [IMAGE]},
        call,
        result | {"output": None},
    ]
    plain = [
        *user("From /root:\nTask:\nCount the files."),
        call,
        result
        | {"output": "[The tool returned image content here, which this model cannot read.]"},
        call,
        result | {"output": ""},
    ]
    hints = {
        "client_metadata": {"a": "b"},
        "prompt_cache_key": "a",
        "include": ["reasoning.encrypted_content"],
    }
    response = respond(scripted, input=given, max_output_tokens=1, **hints)
    assert response["usage"]["input_tokens"] == input_tokens(scripted, input=plain)


SEARCHED = {"type": "computer_call_output", "output": {"type": "computer_screenshot"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [*TOOLS, {"type": "local_shell"}]}, "tools[2].type", "'local_shell'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        ({"tools": [WEATHER]}, "tools[0].name", "missing"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"input": user([IMAGE])}, "input[0].content[0]", "'input_image'"),
        ({"input": [SEARCHED]}, "input[0].type", "'computer_call_output'"),
        ({"input": [{"content": "Hi"}]}, "input[0].role", "missing"),
        ({"input": []}, "input", "input"),
        ({"input": "word " * 5000}, "input", "context length"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "missing"),
        ({"text": {"verbosity": "terse"}}, "text.verbosity", "terse"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"system": "a"}, "system", "not supported"),
        ({"text": {"type": "json_object"}}, "text.type", "text.format"),
        ({"tools": [TOOLS[0] | {"input_schema": {}}]}, "tools[0].input_schema", "parameters"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls", "item"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, fields, param, words):
    error = scripted.request(PATH, {"input": "Hi", "stream": True} | fields).error(400)
    assert (error["param"], words in error["message"]) == (param, True)
