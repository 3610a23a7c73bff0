"""`tools` and `tool_choice`, as chat completions write them, and the checks for every format."""

import re
import reprlib
from collections import Counter
from typing import Annotated, Any, Literal, NoReturn

from msgspec import Meta, Struct

from llm.errors import RequestError
from llm.frontend.request import TOOL_NAME, Tool, ToolUse

MAX_TOOLS = 1024
_BRIEF = reprlib.Repr()  # It writes out only the start of a large value.
_BRIEF.maxlist, _BRIEF.maxstring, _BRIEF.maxlevel = 16, 256, 2


class _Function(Struct):
    name: Annotated[str, Meta(max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_schema: None = None  # Anthropic's name for the parameters, which must not be skipped.

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class _Tool(Struct):
    function: _Function
    type: Literal["function"] | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _NamedChoice(Struct, tag="function"):
    function: _Function


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


WireTools = Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]
WireToolChoice = Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice
# The legacy fields `functions` and `function_call`.
WireFunctions = Annotated[list[_Function], Meta(max_length=MAX_TOOLS)]
WireFunctionChoice = Literal["none", "auto"] | _Function


def read_tools(given: WireTools) -> tuple[Tool, ...]:
    tools = tuple(tool.function.to_tool() for tool in given)
    check_tools(tools, "function.name", "function.parameters")
    return tools


def read_functions(given: WireFunctions) -> tuple[Tool, ...]:
    tools = tuple(function.to_tool() for function in given)
    check_tools(tools, "name", "parameters", field="functions")
    return tools


def read_tool_use(choice: WireToolChoice | WireFunctionChoice, parallel: bool) -> ToolUse:
    match choice:
        case _NamedChoice(function) | (_Function() as function):
            return ToolUse("required", (function.name,), parallel=False)
        case _AllowedChoice(allowed):
            return ToolUse(allowed.mode, tuple(t.function.name for t in allowed.tools), parallel)
        case _:
            return ToolUse(choice, None, parallel)


def check_tool(tool: Tool, name_param: str, schema_param: str) -> None:
    if not re.fullmatch(TOOL_NAME, tool.name):
        message = f"{name_param} may hold only 256 letters, digits and _ . : / -"
        raise RequestError(message, name_param)
    if "object" not in _BRIEF.repr((tool.parameters or {}).get("type") or "object").lower():
        raise RequestError(f"The parameters of {tool.name} must be an object.", schema_param)


def check_tools(
    tools: tuple[Tool, ...], name_field: str, schema_field: str, field: str = "tools"
) -> None:
    for index, tool in enumerate(tools):
        check_tool(tool, f"{field}[{index}].{name_field}", f"{field}[{index}].{schema_field}")
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise RequestError(f"Two tools are named {name}.", field)


def check_tool_use(use: ToolUse, tools: tuple[Tool, ...], field: str = "tool_choice") -> None:
    names = {tool.name for tool in tools}
    for name in use.only or ():
        if name not in names:
            raise RequestError(f"{field} names {name[:256]}, which is not in tools.", field)
    if use.mode == "required" and (not tools or use.only == ()):
        raise RequestError(f"{field} requires a call, but no tool is offered.", field)


def refuse_tool_type(kind: str, param: str) -> NoReturn:
    message = f"The tool type {kind[:60]!r} is not supported, only functions that the client runs."
    raise RequestError(message, param, "unsupported_parameter")
