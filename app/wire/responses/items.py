"""A conversation's items, as the Responses API writes them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct

from app.wire.messages import Part, join_parts, needed
from llm.errors import RequestError
from llm.frontend.request import MAX_CHARACTERS, Message, ToolCall


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    # A hosted tool's items have objects in these two, and are refused by their type.
    arguments: str | dict[str, Any] | None = None
    output: str | list[Part] | dict[str, Any] | None = None
    tool_calls: list[Any] | None = None  # Of chat completions, and refused.

    @property
    def kind(self) -> str:
        is_reference = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if is_reference else "message")

    def to_message(self, param: str) -> Message:
        if self.tool_calls:
            raise RequestError("Send each call as a function_call item.", f"{param}.tool_calls")
        match self.kind:
            case "message":
                text = join_parts(needed(self.content, f"{param}.content"), f"{param}.content")
                return Message(needed(self.role, f"{param}.role"), text)
            case "reasoning":
                thought = join_parts(self.content or self.summary or "", f"{param}.content")
                return Message("assistant", "", reasoning=thought)
            case "function_call" if not isinstance(self.arguments, dict):
                name = needed(self.name, f"{param}.name")
                call = ToolCall(self.call_id or "", name, self.arguments or "")
                return Message("assistant", "", tool_calls=(call,))
            case "function_call_output" if not isinstance(self.output, dict):
                text = join_parts(needed(self.output, f"{param}.output"), f"{param}.output")
                return Message("tool", text, tool_call_id=self.call_id)
            case "function_call" | "function_call_output":
                raise RequestError("A call's arguments and its output are text.", param)
        message = f"Items of type {self.kind[:40]!r} are not supported."
        raise RequestError(message, f"{param}.type", "unsupported_parameter")


def read_items(items: list[Item], look_up: Callable[[str, str], Message]) -> Iterator[Message]:
    """One message an item. `look_up` takes a stored item's id, and the field that names it."""
    looked_up = 0
    for index, item in enumerate(items):
        param = f"input[{index}]"
        if item.kind == "item_reference":
            message = look_up(needed(item.id, f"{param}.id"), f"{param}.id")
            # A short body can name a long item many times.
            if (looked_up := looked_up + len(msgspec.json.encode(message))) > MAX_CHARACTERS:
                raise RequestError(f"A prompt may have {MAX_CHARACTERS} characters.", "input")
            yield message
        else:
            yield item.to_message(param)


def as_turns(messages: Iterable[Message]) -> Iterator[Message]:
    """A reply's reasoning, text and calls are items of their own, but one turn of a chat."""
    for is_reply, run in groupby(messages, lambda message: message.role == "assistant"):
        if not is_reply:
            yield from run
            continue
        parts = list(run)
        yield Message(
            "assistant",
            "\n".join(part.content for part in parts if part.content),
            tool_calls=tuple(call for part in parts for call in part.tool_calls),
            reasoning="\n".join(part.reasoning for part in parts if part.reasoning) or None,
        )
