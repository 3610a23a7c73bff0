"""A chat's messages, as OpenAI's API and its imitators write them."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from app.wire.messages import (
    Joined,
    Part,
    arguments_text,
    join_parts,
    join_with_images,
    without_billing_header,
)
from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.request import Message, ToolCall

_THINKING_PARTS = ("thinking", "redacted_thinking", "reasoning")


class _Part(Part):
    thinking: str | list[Part] | None = None  # Anthropic's is a string, and Mistral's a list.

    def thought(self, param: str) -> str:
        return join_parts(self.thinking or self.text or "", f"{param}.thinking")


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def to_call(self, call_id: str | None) -> ToolCall:
        arguments = self.arguments
        if isinstance(arguments, dict):
            arguments = arguments_text(arguments, "messages")
        return ToolCall(call_id or "", self.name, arguments or "")


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class WireMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    images: Any = None  # Ollama's, and refused.

    def to_message(self, param: str) -> Message:
        stop_if_abandoned()
        if self.images and self.role == "user":
            raise RequestError("Send each image as an image_url part.", f"{param}.images")
        (text, images), thought = self._content_and_thought(f"{param}.content")
        calls = self.tool_calls or ([_ToolCall(self.function_call)] if self.function_call else [])
        return Message(
            role="tool" if self.role == "function" else self.role,
            content=text or self.refusal or "",
            name=self.name,
            tool_calls=tuple(call.function.to_call(call.id) for call in calls),
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content or thought or None,
            images=images,
        )

    def _content_and_thought(self, param: str) -> tuple[Joined, str]:
        if self.role in ("tool", "function"):
            return join_with_images(self.content or "", param, is_result=True), ""
        if self.role == "assistant":
            text, thought = _split_reply(self.content or "", param)
            return Joined(text), thought
        if self.content is None:
            raise RequestError(f"A {self.role} message needs content.", param)
        if self.role == "user":
            return join_with_images(self.content, param), ""
        return Joined(without_billing_header(join_parts(self.content, param))), ""


def read_messages(given: list[WireMessage]) -> tuple[Message, ...]:
    messages = [message.to_message(f"messages[{i}]") for i, message in enumerate(given)]
    for index in range(1, len(given)):
        reply, result = messages[index - 1], messages[index]
        if given[index].role == "function" and len(reply.tool_calls) == 1:
            # The legacy shape has no ids, and some templates need one to pair the two.
            call = replace(reply.tool_calls[0], id=reply.tool_calls[0].id or f"call_{index}")
            messages[index - 1] = replace(reply, tool_calls=(call,))
            messages[index] = replace(result, tool_call_id=call.id)
    return tuple(messages)


def _split_reply(content: str | list[_Part], param: str) -> tuple[str, str]:
    """Returns an assistant's text and its reasoning."""
    if isinstance(content, str):
        return content, ""
    texts, thoughts = [], []
    for index, part in enumerate(content):
        if part.type in _THINKING_PARTS:
            thoughts.append(part.thought(f"{param}[{index}]"))
        else:
            texts.append(part.read(f"{param}[{index}]"))
    return "\n".join(texts), "\n".join(filter(None, thoughts))
