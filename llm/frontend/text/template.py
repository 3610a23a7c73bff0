"""Finds a model's formats for tool calls and reasoning from its chat template."""

import re
from typing import Any

from llm.frontend.request import Message, Tool, ToolCall
from llm.frontend.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat
from llm.frontend.text.template_messages import template_message, tool_definition

_PROBE_TOOL = Tool("probe", "Probing.", {"type": "object", "properties": {}})
_PROBE_CALL = ToolCall("a1b2c3d4e", _PROBE_TOOL.name, '{"a": 1}')
_PROBE_CHAT = (
    Message("user", "Hi"),
    Message("assistant", "", tool_calls=(_PROBE_CALL,)),
    Message("tool", "Done", tool_call_id=_PROBE_CALL.id),
)
# Some of Mistral's templates put an id between a past call's name and its arguments.
_LAYOUT = re.compile(rf"\s|\[CALL_ID\]{_PROBE_CALL.id}")


class ChatTemplate:
    """A template and its formats. Some models ship a second source, `with_tools`, for tools."""

    def __init__(self, renderer: Any, source: str, with_tools: str) -> None:
        self.source = source
        self.with_tools = with_tools
        self.knows_developer = re.search("""['"]developer['"]""", source) is not None
        self.reasoning = next((f for f in REASONING_FORMATS if _mentions(source, f)), None)
        self.tool_format = _tool_format(renderer, with_tools)

    def __str__(self) -> str:
        calls = f"in the {self.tool_format.name} format" if self.tool_format else "by instruction"
        reasoning = f"reasoning in {self.reasoning.opener}" if self.reasoning else "no reasoning"
        return f"tool calls {calls}; {reasoning}"


def _mentions(source: str, reasoning: ReasoningFormat) -> bool:
    return reasoning.opener in source or reasoning.closer in source


def _tool_format(renderer: Any, source: str) -> ToolFormat | None:
    """Returns the format of the template's calls, or None if it is unknown or omits the tools."""
    try:
        text = renderer.apply_chat_template(
            [template_message(message) for message in _PROBE_CHAT],
            tools=[tool_definition(_PROBE_TOOL)],
            chat_template=source,
            tokenize=False,
        )
    except Exception:  # A template is a program: it can raise anything.
        return None
    if _PROBE_TOOL.description not in text:
        return None
    for candidate in TOOL_FORMATS:
        call = candidate.opener + candidate.start + candidate.head(_PROBE_TOOL.name) + "{"
        if _LAYOUT.sub("", call) in _LAYOUT.sub("", text):
            return candidate
    return None
