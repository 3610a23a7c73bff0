"""Rearranges a conversation so that a template neither refuses nor drops any of it."""

import json
from dataclasses import dataclass
from itertools import groupby, takewhile

from msgspec.structs import replace

from llm.frontend.request import INSTRUCTION_ROLES, Message, Tool
from llm.frontend.text.template_messages import tool_definition

_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""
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
    messages = _with_known_roles(messages, can)
    if not can.repeated_roles:
        messages = _alternating(messages)
    return messages if can.user_after_result else _with_fillers(messages)


def with_tools_as_text(
    messages: list[Message], tools: tuple[Tool, ...], example: str
) -> list[Message]:
    definitions = (tool_definition(tool)["function"] for tool in tools)
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in definitions)
    instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    # A system message of our own would replace the template's default one.
    if first.role in INSTRUCTION_ROLES:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [replace(first, content=f"{instructions}\n\n{first.content}"), *rest]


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
    """Gives each instruction a role that the template takes where it stands."""
    opening = list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    if len(opening) > 1 and not can.later_system:
        messages = [_merged(opening), *messages[len(opening) :]]
    known: list[Message] = []
    for message in messages:
        role = message.role
        if role == "developer" and not (can.later_developer if known else can.developer):
            role = "system"
        if role == "system" and not (can.later_system if known else can.system):
            role = "user"
        known.append(replace(message, role=role))
    return known


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins the messages of one role in a row. Results stay apart, and calls end a message."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1].role == message.role != "tool" and not runs[-1][-1].tool_calls:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_merged, runs))


def _with_fillers(messages: list[Message]) -> list[Message]:
    filled: list[Message] = []
    for message in messages:
        if filled and (filled[-1].role, message.role) == ("tool", "user"):
            filled.append(_FILLER)
        filled.append(message)
    return filled


def _merged(run: list[Message]) -> Message:
    content = _joined("\n\n", *(message.content for message in run))
    return replace(run[-1], role=run[0].role, content=content)


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
