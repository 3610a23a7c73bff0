"""Decides which of a Messages request's tools the model is offered."""

import logging
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from app.wire import unsupported
from app.wire.anthropic.builtin_tools import builtin_definition
from app.wire.messages import needed
from app.wire.tools import MAX_TOOLS, check_tool, check_tools, refuse_tool_type
from llm.errors import RequestError
from llm.frontend.request import Tool, ToolUse

log = logging.getLogger(__name__)

# The families of tools that Anthropic's servers run.
_HOSTED = re.compile(r"(web_search|web_fetch|code_execution|advisor|tool_search)_\w{1,256}")


class WireTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None

    @property
    def hosted_family(self) -> str | None:
        found = _HOSTED.fullmatch(self.type or "")
        return found[1] if found else None

    def read(self, param: str) -> Tool:
        """A hosted tool has only its name."""
        if family := self.hosted_family:
            return Tool(self.name or family)
        if self.allowed_callers is not None and "direct" not in self.allowed_callers:
            raise unsupported.refusal(f"{param}.allowed_callers", (["direct"],))
        description, schema = self._definition(param)
        if self.input_examples:
            schema = schema | {"examples": self.input_examples}
        return Tool(needed(self.name, f"{param}.name"), description, schema, bool(self.strict))

    def _definition(self, param: str) -> tuple[str | None, dict[str, Any]]:
        if self.type is None or self.type == "custom":
            return self.description, needed(self.input_schema, f"{param}.input_schema")
        if self.type == "function":
            message = "This is OpenAI's shape of a tool. Here it has name and input_schema."
            raise RequestError(message, f"{param}.type")
        return builtin_definition(self.type) or refuse_tool_type(self.type, f"{param}.type")


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def read(self) -> ToolUse:
        if self.type == "tool":
            return ToolUse("required", (needed(self.name, "tool_choice.name"),), parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolUse("required" if self.type == "any" else self.type, None, parallel)


class ToolChange(NamedTuple):
    """What a block of the conversation does to the tools on offer."""

    action: Literal["load", "add", "remove"]
    tool: str | WireTool  # A name, or a definition.
    param: str


class _Toolbox:
    """The declared tools, and those of them that are on offer at a point in the conversation."""

    def __init__(self, given: list[WireTool]) -> None:
        tools = tuple(each.read(f"tools[{i}]") for i, each in enumerate(given))
        check_tools(tools, "name", "input_schema")
        declared = list(zip(given, tools, strict=True))
        self._declared = {tool.name: tool for tool in tools}
        self._removed: set[str] = set()
        self.hosted = {tool.name: kind for each, tool in declared if (kind := each.hosted_family)}
        at_once = (t for each, t in declared if not (each.defer_loading or each.hosted_family))
        self._loaded = {tool.name: tool for tool in at_once}
        self._can_client_search = bool(self._loaded)

    @property
    def offered(self) -> tuple[Tool, ...]:
        # Deferring needs a search that can run. Without one, those tools would be out of reach.
        defers = self._can_client_search and "tool_search" not in self.hosted.values()
        tools = self._loaded if defers else self._declared
        absent = self._removed | self.hosted.keys()
        return tuple(tool for name, tool in tools.items() if name not in absent)

    def load(self, name: str) -> None:
        """Appends a deferred tool, so that the prompt stays the same up to the end of the list."""
        if name in self._declared:
            self._loaded[name] = self._declared[name]

    def apply(self, change: ToolChange) -> None:
        action, tool, param = change
        name = tool if isinstance(tool, str) else self._declare(tool, param)
        if name not in self._declared:
            raise RequestError(f"The tool {name[:256]!r} is not in tools.", param)
        if action == "remove":
            self._removed.add(name)
            return
        if action == "add":
            self._removed.discard(name)
        self.load(name)

    def _declare(self, given: WireTool, param: str) -> str:
        tool = given.read(param)
        check_tool(tool, f"{param}.name", f"{param}.input_schema")
        self._declared[tool.name] = tool
        if len(self._declared) > MAX_TOOLS:
            raise RequestError(f"A conversation may have {MAX_TOOLS} tools.", param)
        self.hosted.pop(tool.name, None)
        if family := given.hosted_family:
            self.hosted[tool.name] = family
        return tool.name


def offered_tools(
    given: list[WireTool], changes: Iterable[ToolChange], called: Iterable[str], use: ToolUse
) -> tuple[Tool, ...]:
    """Returns the tools that the model sees. `called` names the calls in the history."""
    toolbox = _Toolbox(given)
    for change in changes:
        toolbox.apply(change)
    for name in (*called, *(use.only or ())):
        toolbox.load(name)
    for name in use.only or ():
        if name in toolbox.hosted:
            message = f"tool_choice names {name}, a hosted tool, which this server cannot run."
            raise RequestError(message, "tool_choice", "unsupported_parameter")
    if toolbox.hosted:
        log.info("Left out hosted tools: %s", ", ".join(sorted(set(toolbox.hosted.values()))))
    return toolbox.offered
