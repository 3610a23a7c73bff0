"""A chat's messages, as OpenAI's API writes them, and the text parts that all formats have."""

from typing import Literal, TypeVar

from msgspec import Struct

from llm.errors import RequestError
from llm.frontend.request import Message, ToolCall

Value = TypeVar("Value")

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = ("image", "audio", "video", "file", "document")


def needed(value: Value | None, param: str) -> Value:
    """For a field that only some kinds of an object must have."""
    if value is None:
        raise RequestError(f"{param} is missing.", param)
    return value


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    @property
    def is_text(self) -> bool:
        return self.type in (*_TEXT_PARTS, "refusal")

    def read(self, param: str) -> str:
        if not self.is_text:
            raise RequestError(f"This model reads text only, not {self.type[:40]!r} parts.", param)
        field = "refusal" if self.type == "refusal" else "text"
        if (text := getattr(self, field)) is None:
            raise RequestError(f"A {self.type} part needs its '{field}' field.", param)
        return str(text)

    def read_in_result(self, param: str) -> str:
        """Returns the text, or a note in place of a part that the model cannot read.

        A client cannot take back what its tool returned, so a refusal would end the conversation.
        """
        if self.is_text:
            return self.read(param)
        kind = next((kind for kind in _MEDIA if kind in self.type), "other")
        return f"[The tool returned {kind} content here, which this model cannot read.]"


def join_parts(content: str | list[Part], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.read(f"{param}[{i}]") for i, part in enumerate(content))


def join_result(content: str | list[Part], param: str) -> str:
    """Joins the parts of a tool's result, with a note in place of each that is not text."""
    if isinstance(content, str):
        return content
    return "\n".join(part.read_in_result(f"{param}[{i}]") for i, part in enumerate(content))


class _Function(Struct):
    name: str
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class WireMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def to_message(self, param: str) -> Message:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message needs content.", f"{param}.content")
        calls = self.tool_calls or ([_ToolCall(self.function_call)] if self.function_call else [])
        join = join_result if self.role == "tool" else join_parts
        return Message(
            self.role,
            join(self.content or "", f"{param}.content") or self.refusal or "",
            self.name,
            tuple(ToolCall(c.id or "", c.function.name, c.function.arguments or "") for c in calls),
            self.tool_call_id,
            self.reasoning or self.reasoning_content,
        )
