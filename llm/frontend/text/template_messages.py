"""Messages and tools in the shapes that chat templates expect."""

import hashlib
import json
from itertools import groupby
from typing import Any

import msgspec

from llm.frontend.request import Message, Tool, ToolCall
from llm.frontend.text.formats import TAGGED_JSON

Json = dict[str, Any]

_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""


def template_message(message: Message, id_length: int | None = None) -> Json:
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, id_length),
        "tool_calls": [_call(call, id_length) for call in message.tool_calls],
        "reasoning_content": message.reasoning,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content} | given


def tool_definition(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def with_tools_as_text(messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
    """Writes tools, calls and results into plain messages, for a template that would drop them."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            plain.append(Message("user", "\n".join(results)))
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(_as_json(tool_definition(tool)["function"]) for tool in tools),
        example=_call_text("tool name", '{"argument name": "value"}'),
    )
    if plain[0].role in ("system", "developer"):
        return [_with_content(plain[0], f"{plain[0].content}\n\n{instructions}"), *plain[1:]]
    # Not every template accepts a system message.
    return [_with_content(plain[0], f"{instructions}\n\n{plain[0].content}"), *plain[1:]]


def _with_calls_as_text(message: Message) -> Message:
    calls = [_call_text(call.name, call.arguments or "{}") for call in message.tool_calls]
    content = "\n".join(filter(None, [message.content, *calls]))
    return msgspec.structs.replace(message, content=content, tool_calls=())


def _with_content(message: Message, content: str) -> Message:
    return msgspec.structs.replace(message, content=content)


def _call_text(name: str, arguments: str) -> str:
    return f"{TAGGED_JSON.opener}\n{TAGGED_JSON.head(name)}{arguments}{TAGGED_JSON.after_arguments}"


def _as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(call: ToolCall, id_length: int | None) -> Json:
    """Decodes the arguments, as templates expect. If they are no JSON object, they stay text."""
    arguments: Json | str
    try:
        arguments = msgspec.json.decode(call.arguments or "{}", type=Json | None) or {}
    except (msgspec.DecodeError, RecursionError):
        arguments = call.arguments
    return {
        "id": _call_id(call.id, id_length),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _call_id(given: str, length: int | None) -> str:
    if length is None or (len(given) == length and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:length]
