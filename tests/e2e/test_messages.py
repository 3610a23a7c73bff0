"""Anthropic's Messages API, from random weights that a hook makes say a script."""

import anthropic
import pytest

from tests.support.protocol import read_events
from tests.support.schemas import CITY, CLOCK, WEATHER
from tests.support.server import user
from tests.support.templates import TAGGED_OSLO, TAGGED_TIME

PATH = "/v1/messages"
TOOLS = [
    {
        "name": "get_weather",
        "description": WEATHER["function"]["description"],
        "input_schema": CITY,
    },
    {"name": "get_time", "description": CLOCK["function"]["description"], "input_schema": {}},
]
THINKS = {"thinking": {"type": "adaptive"}}
THOUGHT = "<think>\nHm.\n</think>\n\n"


def send(server, stream, words, after=(), **fields):
    messages = [*user(server.script(words)), *after]
    fields = {"model": server.name, "max_tokens": 90, "messages": messages} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def gist(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


def test_thinking_text_and_calls_are_blocks(scripted, stream):
    words = f"{THOUGHT}Let me look.\n{TAGGED_OSLO}\n{TAGGED_TIME}"
    message = send(scripted, stream, words, tools=TOOLS, **THINKS)
    calls = [("get_weather", {"city": "Oslo"}), ("get_time", {})]
    assert gist(message) == ["Hm.", "Let me look.", *calls]
    assert message.content[0].signature
    assert message.content[2].id != message.content[3].id
    assert message.stop_reason == "tool_use"


def test_the_events_come_in_order(scripted):
    body = {"messages": user(scripted.script(f"{THOUGHT}Yes")), "stream": True} | THINKS
    events = read_events(scripted.request(PATH, body).text)
    kinds = [
        (event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events
    ]
    assert list(dict.fromkeys(kinds)) == [
        ("message_start", None),
        *((kind, 0) for kind in ("content_block_start", "thinking_delta", "signature_delta")),
        ("content_block_stop", 0),
        *((kind, 1) for kind in ("content_block_start", "text_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] > 0


def test_thinking_is_off_unless_asked_for_and_can_be_hidden_or_capped(scripted, stream):
    def blocks(words, **fields):
        return [
            (b.type, getattr(b, b.type)) for b in send(scripted, stream, words, **fields).content
        ]

    assert [kind for kind, _ in blocks(f"{THOUGHT}Yes")] == ["text"]
    for asked in (
        {"thinking_token_budget": 9},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ):
        assert blocks(f"{THOUGHT}Yes", extra_body=asked) == [("thinking", "Hm."), ("text", "Yes")]
    hidden = {"type": "adaptive", "display": "omitted"}
    assert blocks(f"{THOUGHT}Yes", thinking=hidden) == [("thinking", ""), ("text", "Yes")]
    titles = {"thinking": hidden | {"display": "titles"}}
    assert blocks(f"{THOUGHT}Yes", extra_body=titles) == [("thinking", ""), ("text", "Yes")]
    none = {"thinking": {"type": "between_tools"}}
    assert [kind for kind, _ in blocks(f"{THOUGHT}Yes", extra_body=none)] == ["text"]
    capped = {"type": "enabled", "budget_tokens": 3}
    assert blocks("<think> a a a b", thinking=capped) == [("thinking", "a a"), ("text", "b")]


def test_each_way_to_stop_is_named(scripted, stream):
    def end(words, **fields):
        message = send(scripted, stream, words, **fields)
        return gist(message), message.stop_reason, message.stop_sequence

    assert end("One two") == (["One two"], "end_turn", None)
    assert end("") == ([""], "end_turn", None)
    assert end("One two", stop_sequences=["x", "e t"]) == (["On"], "stop_sequence", "e t")
    assert end("One two", max_tokens=1) == (["One"], "max_tokens", None)
    cut = end(TAGGED_OSLO, tools=TOOLS, max_tokens=17)
    assert cut == ([("get_weather", {})], "max_tokens", None)


def test_the_fields_that_steer_a_reply(scripted):
    def say(words, **fields):
        return gist(send(scripted, False, words, **fields))

    schema = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    assert say("no", output_config={"format": schema}) == ['"yes"']
    named = {"type": "tool", "name": "get_time"}
    assert say(TAGGED_OSLO, tools=TOOLS, tool_choice=named) == [("get_time", {})]
    one = {"type": "any", "disable_parallel_tool_use": True}
    assert say("Hello", tools=TOOLS[1:], tool_choice=one) == [("get_time", {})]
    assert say(f"{TAGGED_TIME}\n{TAGGED_TIME}", tools=TOOLS, tool_choice=one) == [("get_time", {})]
    [text] = say(TAGGED_TIME, tools=TOOLS, tool_choice={"type": "none"})
    assert isinstance(text, str)


def test_blocks_give_chats_prompt(scripted):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No")], "is_error": True}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    turns = [
        *user("One"),
        *user([text("Two")]),
        {"role": "assistant", "content": [thought, text("Look."), call]},
        *user([result, text("Again")]),
        {"role": "assistant", "content": "Well"},
    ]
    counted = scripted.anthropic.messages.count_tokens(
        model=scripted.name, system=[text("Be"), text("brief")], messages=turns, tools=TOOLS
    )
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "system", "content": "Be\nbrief"},
        *user("One\nTwo"),
        {"role": "assistant", "content": "Look.", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "Error: No"},
        *user("Again"),
        turns[-1],
    ]
    same = {"tools": [WEATHER, CLOCK], "continue_final_message": True}
    assert counted.input_tokens == scripted.prompt_tokens(chat, **same)


def test_a_system_message_can_be_cleared_by_the_next_turn(scripted):
    def count(*messages):
        return scripted.request(f"{PATH}/count_tokens", {"messages": messages}).json["input_tokens"]

    [ask], reply = user("Hi"), {"role": "assistant", "content": "Yes"}
    note = {"role": "system", "content": "In French.", "clear_at": "next_user_message"}
    assert count(ask, note) > count(ask)
    assert count(ask, note, reply, ask) == count(ask, reply, ask)


def test_cached_tokens_are_counted_apart(scripted, stream):
    cold, warm = (send(scripted, stream, "a", system=f"{stream} word" * 99).usage for _ in "12")
    assert warm.cache_read_input_tokens > 99 > warm.input_tokens
    assert len({usage.input_tokens + usage.cache_read_input_tokens for usage in (cold, warm)}) == 1


def test_a_failure_ends_the_stream(scripted, stream):
    with pytest.raises(anthropic.APIStatusError, match="logits processor") as raised:
        send(scripted, stream, "", messages=user("RAISE"))
    assert raised.value.body["error"]["type"] == "api_error"


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}


def test_an_image_in_a_tools_result_becomes_a_note(scripted):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    chat = [{"role": "tool", "content": [image]}]
    tokens = scripted.request("/tokenize", {"messages": chat}).json["tokens"]
    assert "[The tool returned image content here" in scripted.tokenizer.decode(tokens)
    counted = scripted.anthropic.messages.count_tokens(
        model=scripted.name, messages=user([RESULT]), **THINKS
    )
    assert counted.input_tokens == len(tokens)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "computer_20250124", "name": "a"}]}, "'computer_20250124'"),
        ({"tools": [WEATHER]}, "tools[0].type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema is missing"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ({"messages": user([IMAGE])}, "messages[0].content[0]: This model reads text only"),
        ({"messages": user([])}, "needs content"),
        ({"messages": user("word " * 5000)}, "context length"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"stop": "a"}, "stop is not supported"),
        ({"tools": [TOOLS[0] | {"allowed_callers": ["code"]}]}, "tools[0].allowed_callers"),
        ({"thinking": {"type": "adaptive", "display": "all"}}, "'summarized'"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_use"),
        ({"max_output_tokens": 1}, "max_output_tokens is not supported"),
        ({"instructions": "a"}, "instructions is not supported"),
        ({"model": "claude"}, "'claude' is not served"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_anthropics_shape(scripted, fields, words):
    reply = scripted.request(PATH, {"messages": user("Hi"), "stream": True} | fields)
    kind = {400: "invalid_request_error", 404: "not_found_error"}[reply.status]
    error = anthropic.types.ErrorResponse.model_validate(reply.json)
    assert (error.error.type, error.request_id) == (kind, reply.headers["Request-Id"])
    assert words in error.error.message
