"""A chat's messages, as OpenAI's API writes them."""

from typing import Literal

from msgspec import Struct

from llm.errors import RequestError
from llm.request import Message, ToolCall


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def read(self, param: str) -> str:
        if self.type not in ("text", "refusal"):
            raise RequestError(f"This model reads text only, not {self.type[:40]!r} parts.", param)
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise RequestError(f"A {self.type} part needs its '{self.type}' field.", param)
        return text


class _Function(Struct):
    name: str
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class WireMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def to_message(self, param: str) -> Message:
        content = self.content
        if isinstance(content, list):
            parts = (part.read(f"{param}.content[{i}]") for i, part in enumerate(content))
            content = "\n".join(parts)
        if content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message needs content.", f"{param}.content")
        calls = self.tool_calls or ([_ToolCall(self.function_call)] if self.function_call else [])
        return Message(
            self.role,
            content or self.refusal or "",
            self.name,
            tuple(ToolCall(c.id or "", c.function.name, c.function.arguments or "") for c in calls),
            self.tool_call_id,
            self.reasoning or self.reasoning_content,
        )
