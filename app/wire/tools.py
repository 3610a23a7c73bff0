"""`tools` and `tool_choice`, as OpenAI's API writes them."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llm.errors import RequestError
from llm.request import TOOL_NAME, Tool, ToolUse

MAX_TOOLS = 1024


class _Function(Struct):
    name: Annotated[str, Meta(max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_schema: None = None  # Anthropic's name for the parameters, which must not be skipped.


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


def read_tools(given: WireTools) -> tuple[Tool, ...]:
    functions = [tool.function for tool in given]
    for name, count in Counter(function.name for function in functions).items():
        if count > 1:
            raise RequestError(f"Two tools are named {name}.", "tools")
    for index, function in enumerate(functions):
        if not re.fullmatch(TOOL_NAME, function.name):
            param = f"tools[{index}].function.name"
            raise RequestError(f"{param} may hold only letters, digits and _ . : / -", param)
        if "object" not in str((function.parameters or {}).get("type") or "object").lower():
            param = f"tools[{index}].function.parameters"
            raise RequestError(f"The parameters of {function.name} must be an object.", param)
    return tuple(Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions)


def read_tool_use(choice: WireToolChoice, parallel: bool, tools: tuple[Tool, ...]) -> ToolUse:
    match choice:
        case _NamedChoice(function):
            use = ToolUse("required", (function.name,), parallel=False)
        case _AllowedChoice(allowed):
            use = ToolUse(allowed.mode, tuple(t.function.name for t in allowed.tools), parallel)
        case _:
            use = ToolUse(choice, None, parallel)
    names = {tool.name for tool in tools}
    for name in use.only or ():
        if name not in names:
            raise RequestError(f"tool_choice names {name}, which is not in tools.", "tool_choice")
    if use.mode == "required" and (not tools or use.only == ()):
        raise RequestError("tool_choice requires a call, but no tool is offered.", "tool_choice")
    return use
