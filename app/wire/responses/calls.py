"""Renders the model's call as the item and the events of the type of tool that the client gave."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from app.wire.blocks import Block
from app.wire.reply import Json
from app.wire.responses.custom_input import InputReader
from app.wire.responses.tools import Callee, Toolbox

# Each event's type, and the fields that are its own.
_Events = list[tuple[str, Json]]


class Call(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, block: Block, callee: Callee) -> None:
        self._block = block
        self._names = {field: name for field, name in callee._asdict().items() if name}

    @abstractmethod
    def fields(self) -> Json:
        """Returns the item so far, but for its ids and its status."""

    def grow(self, arguments: str) -> _Events:
        """Takes the next piece of the arguments."""
        return []

    def close(self) -> _Events:
        return []


class _FunctionCall(Call):
    id_prefix = "fc"

    def fields(self) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._block.text}

    def grow(self, arguments: str) -> _Events:
        return [("function_call_arguments.delta", {"delta": arguments})]

    def close(self) -> _Events:
        done = {"name": self._names["name"], "arguments": self._block.text}
        return [("function_call_arguments.done", done)]


class _CustomCall(Call):
    id_prefix = "ctc"

    def __init__(self, block: Block, callee: Callee) -> None:
        super().__init__(block, callee)
        self._input = InputReader()

    def fields(self) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": self._input.text}

    def grow(self, arguments: str) -> _Events:
        delta = self._input.add(arguments)
        return [("custom_tool_call_input.delta", {"delta": delta})] if delta else []

    def close(self) -> _Events:
        return [("custom_tool_call_input.done", {"input": self._input.text})]


class _SearchCall(Call):
    """A tool search's arguments are an object, so they come only once they are whole."""

    id_prefix = "tsc"

    def fields(self) -> Json:
        try:
            arguments = msgspec.json.decode(self._block.text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            arguments = {}
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}


_CALLS: dict[str | None, type[Call]] = {"custom": _CustomCall, "tool_search": _SearchCall}


def call_of(block: Block, toolbox: Toolbox) -> Call:
    kind, callee = toolbox.called(block.tool)
    return _CALLS.get(kind, _FunctionCall)(block, callee)
