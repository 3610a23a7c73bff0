"""Messages and tools in the shapes that chat templates expect."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from llm.frontend.grammar.schema_tree import TYPES, Json, keyword_or
from llm.frontend.request import Message, Tool, ToolCall


@dataclass(frozen=True, kw_only=True)
class CallStyle:
    """How a template wants past calls. The defaults are what most want."""

    # An id is as the client gave it, nine letters and digits, or `functions.NAME:NUMBER`.
    ids: Literal["given", "short", "named"] = "given"
    # "object" is for a template that cannot even show text that is no JSON object.
    arguments: Literal["decoded", "text", "object"] = "decoded"
    names_results: bool = False


def template_messages(messages: Iterable[Message], style: CallStyle) -> list[Json]:
    calls: dict[str | None, Json] = {}  # The latest call with each id that the client gave.
    conversation, count = [], 0
    for message in messages:
        own = [_call(call, count + index, style) for index, call in enumerate(message.tool_calls)]
        calls |= {call.id: each for call, each in zip(message.tool_calls, own, strict=True)}
        count += len(own)
        answered, given_id = calls.get(message.tool_call_id), message.tool_call_id
        name = answered["function"]["name"] if answered and style.names_results else None
        optional = {
            "name": message.name or name,
            "tool_call_id": answered["id"] if answered else given_id and _id(given_id, style),
            "tool_calls": own,
            "reasoning_content": message.reasoning,
        }
        given = {key: value for key, value in optional.items() if value}
        conversation.append({"role": message.role, "content": message.content} | given)
    return conversation


def in_parts(conversation: list[Json]) -> list[Json]:
    """For a template that shows only lists of parts, as some models for images have."""
    return [
        each | {"content": [{"type": "text", "text": text}]}
        if isinstance(text := each["content"], str)
        else each
        for each in conversation
    ]


def tool_definition(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def plain_definition(tool: Tool) -> Json:
    """Spells the tool's schema out, for a template that needs one type and a description."""
    parameters = _spelt_out({"type": "object"} | (tool.parameters or {}))
    return tool_definition(msgspec.structs.replace(tool, parameters=parameters))


def _spelt_out(given: Any) -> Json:
    schema: Json = {"description": ""} | (given if isinstance(given, dict) else {})
    options = (
        each.get("type") for each in keyword_or(schema, "anyOf", []) if isinstance(each, dict)
    )
    named = [*keyword_or(schema, "type", [schema.get("type")]), *options]
    schema["type"] = next((each for each in named if each in TYPES and each != "null"), "string")
    if schema["type"] == "array":
        schema["items"] = _spelt_out(schema.get("items"))
    if schema["type"] == "object":
        properties = keyword_or(schema, "properties", {}).items()
        schema = {"required": [], "additionalProperties": False if properties else {}} | schema
        schema["properties"] = {key: _spelt_out(each) for key, each in properties}
    return schema


def _call(call: ToolCall, number: int, style: CallStyle) -> Json:
    return {
        "id": f"functions.{call.name}:{number}" if style.ids == "named" else _id(call.id, style),
        "type": "function",
        "function": {"name": call.name, "arguments": _arguments(call.arguments or "{}", style)},
    }


def _arguments(text: str, style: CallStyle) -> Json | str:
    if style.arguments == "text":
        return text
    try:
        return msgspec.json.decode(text, type=Json | None) or {}
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": text} if style.arguments == "object" else text


def _id(given: str, style: CallStyle) -> str:
    if style.ids != "short":
        return given
    tail = given[-9:]
    is_usable = len(tail) == 9 and tail.isalnum()
    return tail if is_usable else hashlib.sha256(given.encode()).hexdigest()[:9]
