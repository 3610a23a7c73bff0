"""No request, however wrong, gets a 500."""

import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from app.wire.anthropic.request import MessagesBody
from app.wire.chat.request import ChatBody
from app.wire.completions.request import CompletionBody
from app.wire.responses.request import ResponsesBody
from tests.support.server import CHAT

SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"$ref": "#"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "1", "output": "ok"},
]
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
TURNS = [
    MESSAGES[0],
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
]
TEXT = {"type": "text", "text": "Hi"}
FOUND = [
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "document", "source": {"type": "content", "content": [dict(TEXT)]}},
    {"type": "search_result", "source": "a", "content": [dict(TEXT)]},
]
ADDED = {"type": "tool_definition", "definition": {"type": "memory_20250818", "name": "memory"}}
CLEAR = {"type": "clear_tool_uses_20250919", "clear_tool_inputs": ["f"]}
AGENT = {
    "messages": [
        *TURNS[:2],
        {"role": "user", "content": [TURNS[2]["content"][0] | {"content": FOUND}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": ADDED}]},
    ],
    "tools": [
        {"name": "f", "input_schema": {}, "defer_loading": True},
        {"type": "bash_20250124", "name": "bash"},
        {"type": "web_search_20250305"},
    ],
    "context_management": {
        "edits": [CLEAR | {each: {"type": "tool_uses", "value": 0} for each in ("trigger", "keep")}]
    },
}
LEGACY = [
    {"role": "assistant", "function_call": {"name": "f", "arguments": {"a": []}}},
    {"role": "function", "name": "f", "content": None},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": [dict(TEXT)]}]},
]
SOUND = [
    ("/v1/messages", AGENT),
    (CHAT, {"messages": LEGACY, "functions": [{"name": "f"}], "function_call": {"name": "f"}}),
    ("/v1/responses", {"input": ITEMS, "tools": [FUNCTION], "tool_choice": dict(FUNCTION)}),
    ("/v1/messages", {"messages": TURNS, "tools": [{"name": "f", "input_schema": SCHEMA}]}),
    (CHAT, {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required"}),
    (CHAT, {"messages": MESSAGES[:1], "response_format": FORMAT, "temperature": 1}),
    ("/v1/completions", {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "stream": True}),
    ("/v1/completions", {"prompt": "Hi", "structured_outputs": {"regex": "a+"}}),
    ("/tokenize", {"messages": MESSAGES}),
    ("/detokenize", {"tokens": [5, 6]}),
]
BODIES = (ChatBody, CompletionBody, ResponsesBody, MessagesBody)
FIELDS = sorted({field for body in BODIES for field in body.__struct_fields__} - {"model"})
EDGES = [
    0,
    1,
    -1,
    2,
    2**31,
    2**63,
    -(2**63),
    10**30,
    1e-300,
    1e308,
    "",
    "\0",
    "\ud800",
    "{",
    "$ref",
]
values = st.recursive(
    st.none() | st.booleans() | st.sampled_from(EDGES) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*SCHEMA, *CALL, "enum", "$ref", "7", "json"]), inner)
    ),
    max_leaves=4,
)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=600)
@given(st.sampled_from(SOUND), st.data())
def test_a_mutated_request_is_answered_or_refused(tiny_server, sound, data):
    path, body = copy.deepcopy(sound)
    for _ in range(data.draw(st.integers(1, 2))):
        spots = [*places(body), *((body, field) for field in FIELDS)]
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        holder[key] = data.draw(values)
    limit = "max_output_tokens" if "responses" in path else "max_tokens"
    reply = tiny_server.request(path, body | {limit: 2, "max_completion_tokens": None})
    assert reply.status == 200 or (reply.status == 400 and reply.json["error"]["message"])
    assert "server_error" not in reply.text
    assert "api_error" not in reply.text
