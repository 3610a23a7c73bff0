"""A conversation's items, as the Responses API writes them, and the messages that they become."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from app.wire.gil import long_call
from app.wire.messages import Part, join_parts, join_result, join_with_images, needed
from app.wire.responses.custom_input import as_arguments
from app.wire.responses.tools import Callee, Toolbox, WireTools
from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.nesting import json_keys
from llm.frontend.request import MAX_CHARACTERS, Message, ToolCall

# What hosted tools did in earlier turns. The model never had those tools, so it is not shown these.
_HOSTED_ITEMS = frozenset(
    (
        *("code_interpreter_call", "file_search_call", "image_generation_call", "web_search_call"),
        *("mcp_approval_request", "mcp_approval_response", "mcp_call", "mcp_list_tools"),
    )
)


class _Part(Part):
    encrypted_content: str | None = None

    def in_the_clear(self) -> "_Part":
        """Codex takes what one agent writes to another for ciphertext, but none is made here."""
        is_marked = self.type == "encrypted_content"
        return _Part("input_text", self.encrypted_content) if is_marked else self


def _checked_parts(parts: list[_Part], param: str, is_result: bool) -> str | list[_Part]:
    """Joins them as text, unless one is an image. Then each gets its plainest form."""
    checked = []
    for index, part in enumerate(parts):
        piece = part.piece(f"{param}[{index}]", is_result)
        if isinstance(piece, str):
            checked.append(_Part("input_text", piece))
        else:
            detail = "low" if piece.is_low_detail else "auto"
            checked.append(_Part("input_image", image_url=piece.url, detail=detail))
    return join_parts(checked, param) if all(each.is_text for each in checked) else checked


class Item(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    # Some tools' items have an object here, and are refused by their type.
    output: str | list[_Part] | dict[str, Any] | None = None
    execution: Literal["server", "client"] | None = None
    tools: WireTools | None = None
    author: str | None = None
    tool_calls: list[Any] | None = None  # Of chat completions, and refused.

    @property
    def kind(self) -> str:
        is_reference = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if is_reference else "message")

    def checked(self, param: str, reads_images: bool = False) -> "Item":
        """Returns the item with only the fields of its type, in the form in which it is stored."""
        if self.tool_calls:
            raise RequestError("Send each call as a function_call item.", f"{param}.tool_calls")
        json_keys(self.arguments, f"{param}.arguments")  # Checks the nesting.
        bare = Item(self.kind, self.id)
        call = replace(bare, call_id=self.call_id, namespace=self.namespace or None)
        match self.kind:
            case "message" if self.role == "user" and isinstance(self.content, list):
                parts = [part.in_the_clear() for part in self.content]
                content = _checked_parts(parts, f"{param}.content", is_result=False)
                return replace(bare, role="user", content=content)
            case "message":
                role = needed(self.role, f"{param}.role")
                return replace(bare, role=role, content=self._text(param))
            case "agent_message":
                text = f"From {self.author or 'another agent'}:\n{self._text(param)}"
                return Item("message", self.id, role="user", content=text)
            case "reasoning" if self.content:
                return replace(bare, content=self._text(param))
            case "reasoning":
                return replace(bare, content=join_parts(self.summary or "", f"{param}.summary"))
            case "function_call":
                name = needed(self.name, f"{param}.name")
                return replace(call, name=name, arguments=self._arguments())
            case "custom_tool_call":
                name = needed(self.name, f"{param}.name")
                return replace(call, name=name, input=needed(self.input, f"{param}.input"))
            case "function_call_output" | "custom_tool_call_output":
                output = self._output(f"{param}.output", reads_images)
                return replace(bare, call_id=self.call_id, output=output)
            case "tool_search_call":
                return replace(call, execution=self.execution, arguments=self.arguments)
            case "tool_search_output" | "additional_tools":
                tools = needed(self.tools, f"{param}.tools")
                return replace(call, execution=self.execution, tools=tools)
        message = f"Items of type {self.kind[:40]!r} are not supported."
        raise RequestError(message, f"{param}.type", "unsupported_parameter")

    def to_message(self, toolbox: Toolbox, param: str) -> Message | None:
        """Returns a checked item's message. Those that only bring tools have none."""
        match self.type:
            case "message":
                text, images = join_with_images(self.content or "", f"{param}.content")
                return Message(self.role or "user", text, images=images)
            case "reasoning":
                return Message("assistant", "", reasoning=str(self.content))
            case "function_call_output" | "custom_tool_call_output":
                assert not isinstance(self.output, dict)
                text, images = join_with_images(self.output or "", f"{param}.output")
                return Message("tool", text, tool_call_id=self.call_id, images=images)
            case "tool_search_call" | "tool_search_output" if self.execution == "server":
                return None
            case "function_call" | "custom_tool_call" | "tool_search_call":
                name = toolbox.name_of(Callee(self.name, self.namespace))
                arguments = self._arguments() if self.input is None else as_arguments(self.input)
                call = ToolCall(self.call_id or "", name, arguments)
                return Message("assistant", "", tool_calls=(call,))
            case "tool_search_output":
                names = ", ".join(toolbox.names_in(self.tools or []))
                text = f"You can now call: {names}" if names else "No tools were found."
                return Message("tool", text, tool_call_id=self.call_id)
        return None

    def _text(self, param: str) -> str:
        content = needed(self.content, f"{param}.content")
        if isinstance(content, str):
            return content
        return join_parts([part.in_the_clear() for part in content], f"{param}.content")

    def _output(self, param: str, reads_images: bool) -> str | list[_Part]:
        if isinstance(self.output, dict):
            raise RequestError("A call's output is text.", param)
        if reads_images and isinstance(self.output, list):
            return _checked_parts(self.output, param, is_result=True)
        return join_result(self.output or "", param)

    def _arguments(self) -> str:
        if isinstance(self.arguments, dict):
            with long_call():
                return msgspec.json.encode(self.arguments).decode()
        return self.arguments or ""


def read_items(
    items: list[Item], look_up: Callable[[str, str], Item], reads_images: bool = False
) -> Iterator[tuple[Item, str]]:
    """Yields each item that the model is to read, checked, and the field that holds it.

    `look_up` takes a stored item's id, and the field that names it.
    """
    looked_up = 0
    for index, item in enumerate(items):
        stop_if_abandoned()
        param = f"input[{index}]"
        if item.kind == "item_reference":
            stored = look_up(needed(item.id, f"{param}.id"), f"{param}.id")
            # A short body can name a long item many times.
            if (looked_up := looked_up + len(msgspec.json.encode(stored))) > MAX_CHARACTERS:
                raise RequestError(f"A prompt may have {MAX_CHARACTERS} characters.", "input")
            yield stored, param
        elif item.kind not in _HOSTED_ITEMS:
            yield item.checked(param, reads_images), param


def as_turns(placed: Iterable[tuple[Item, str]], toolbox: Toolbox) -> Iterator[Message]:
    """A reply's reasoning, text and calls are items of their own, but one turn of a chat."""
    messages = filter(None, (item.to_message(toolbox, param) for item, param in placed))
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
