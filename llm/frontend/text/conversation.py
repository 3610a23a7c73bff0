"""Rearranges a conversation so that a template neither refuses nor drops any of it."""

import json
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from llm.frontend.request import Message, Tool
from llm.frontend.text.template_messages import tool_definition

_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""
_INSTRUCTING = ("system", "developer")
# Stands between two messages that the template does not let follow each other.
_FILLER = Message("assistant", " ")


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template shows as it is given."""

    system: bool
    later_system: bool
    developer: bool
    later_developer: bool
    repeated_roles: bool
    calls: bool
    parallel_calls: bool
    text_with_calls: bool
    text_and_thought_with_calls: bool
    results: bool
    user_after_result: bool


def fitted(messages: list[Message], can: Abilities) -> list[Message]:
    if not can.calls:
        messages = list(map(_with_calls_as_text, messages))
    elif not can.text_with_calls:
        messages = [part for message in messages for part in _text_then_calls(message)]
    elif not can.text_and_thought_with_calls:
        messages = list(map(_with_text_as_thought, messages))
    if not can.results:
        messages = _with_results_as_text(messages)
    if can.calls and not can.parallel_calls:
        messages = _one_call_at_a_time(messages)
    return _with_known_roles(messages, can)


def with_tools_as_text(
    messages: list[Message], tools: tuple[Tool, ...], example: str
) -> list[Message]:
    definitions = (tool_definition(tool)["function"] for tool in tools)
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in definitions)
    instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    # A system message of our own would replace the template's default one.
    parts = (first.content, instructions)[:: 1 if first.role in _INSTRUCTING else -1]
    return [replace(first, content="\n\n".join(parts)), *rest]


def _with_calls_as_text(message: Message) -> Message:
    calls = (
        f'<tool_call>\n{{"name": "{call.name}", "arguments": {call.arguments or "{}"}}}\n'
        "</tool_call>"
        for call in message.tool_calls
    )
    return replace(message, content=_joined("\n", message.content, *calls), tool_calls=())


def _text_then_calls(message: Message) -> list[Message]:
    if not (message.tool_calls and message.content):
        return [message]
    return [replace(message, tool_calls=()), replace(message, content="", reasoning=None)]


def _with_text_as_thought(message: Message) -> Message:
    if not (message.tool_calls and message.reasoning):
        return message
    return replace(message, content="", reasoning=_joined("\n", message.reasoning, message.content))


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            plain.append(Message("user", "\n".join(results)))
        else:
            plain += run
    return plain


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Gives each call a message of its own, and puts its result right after it."""
    groups: list[list[Message]] = []
    by_id: dict[str | None, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and message.tool_call_id in by_id:
            by_id.pop(message.tool_call_id).append(message)
        elif len(message.tool_calls) > 1:
            for index, call in enumerate(message.tool_calls):
                alone = Message("assistant", "") if index else message
                by_id[call.id] = [replace(alone, tool_calls=(call,))]
                groups.append(by_id[call.id])
        else:
            groups.append([message])
            if message.role != "tool":
                by_id.clear()
    return [message for group in groups for message in group]


def _with_known_roles(messages: list[Message], can: Abilities) -> list[Message]:
    """Gives an instruction a role that the template takes there, and keeps turns alternating."""
    known: list[Message] = []
    for message in messages:
        last = known[-1] if known else None
        if message.role == "developer" and not (can.later_developer if last else can.developer):
            message = replace(message, role="system")
        joins_last = False
        if message.role == "system" and not (can.later_system if last else can.system):
            joins_last = len(known) == 1 and known[0].role in _INSTRUCTING
            message = replace(message, role=known[0].role if joins_last else "user")
        if last and not can.repeated_roles and not last.tool_calls:
            joins_last |= last.role == message.role != "tool"
        if last and joins_last:
            content = _joined("\n\n", known.pop().content, message.content)
            message = replace(message, content=content)
        elif last and (last.role, message.role) == ("tool", "user") and not can.user_after_result:
            known.append(_FILLER)
        known.append(message)
    return known


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
