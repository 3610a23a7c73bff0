"""A real model's arguments and answers, when it prefers another key order than the schema's."""

import json

import pytest

from tests.support.schemas import as_format, tool
from tests.support.server import user

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    "closed",
    [{}, pytest.param({"additionalProperties": False}, marks=pytest.mark.slow)],
    ids=["open", "closed"],
)
def test_arguments_come_in_the_order_that_the_history_taught(granite, closed):
    properties = {"limit": INTEGER, "offset": INTEGER, "path": STRING}
    schema = {"type": "object", "properties": properties, "required": ["path"]} | closed
    earlier = {"name": "read_file", "arguments": '{"path": "a.txt", "offset": 10, "limit": 3}'}
    messages = [
        *user("Read a.txt from line 10, 3 lines."),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": earlier}]},
        {"role": "tool", "tool_call_id": "a", "content": "one\ntwo\nthree"},
        *user("Read b.txt from line 20, 5 lines."),
    ]
    tools = [tool("read_file", schema, description="Reads lines of a file.")]
    choice = granite.both_ways(messages=messages, tools=tools, max_tokens=60)
    assert choice.parsed_calls == [("read_file", {"path": "b.txt", "offset": 20, "limit": 5})]


def test_an_answer_ends_without_an_undeclared_key(granite):
    schema = {"type": "object", "properties": {"age": INTEGER, "name": STRING}}
    choice = granite.both_ways(
        messages=user('Repeat exactly: {"name": "Kim", "age": 30}'),
        response_format=as_format(schema | {"required": ["name"]}),
        max_tokens=40,
    )
    assert choice.finish_reason == "stop"
    assert json.loads(choice.content).keys() <= {"age", "name"}
