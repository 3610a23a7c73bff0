"""The Responses API's tools, which the model sees as one flat list of functions."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Raw, Struct

from app.wire.encoding import encode_given
from app.wire.messages import needed
from app.wire.reply import Json
from app.wire.responses.custom_input import input_parameters
from app.wire.responses.grammars import GrammarError, GrammarTranslator
from app.wire.tools import MAX_TOOLS, check_tool, refuse_tool_type
from llm.errors import RequestError
from llm.frontend.request import Tool, ToolUse

log = logging.getLogger(__name__)

# Tools that OpenAI's servers would run. A type may go on with `_preview` or a date.
_HOSTED = (
    *("code_interpreter", "file_search", "image_generation", "mcp"),
    *("programmatic_tool_calling", "tool_search", "web_search"),
)
_MAX_STEM = 250  # Leaves room in a name for the number that tells two apart.
_SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


class _InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class WireTool(Struct, omit_defaults=True):
    type: str | None = None  # The tools that an `mcp_list_tools` item lists have none.
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: "Annotated[list[WireTool], Meta(max_length=MAX_TOOLS)] | None" = None
    execution: Literal["server", "client"] | None = None
    input_schema: Any = None  # Anthropic's name for the parameters.

    @property
    def hosted_as(self) -> str | None:
        if self.type == "tool_search" and self.execution == "client":
            return None
        return next((kind for kind in _HOSTED if (self.type or "").startswith(kind)), None)

    def echo(self) -> Json:
        tool: Json = {"type": self.type, "description": self.description}
        match self.type:
            case "namespace":
                tools = echo_tools(self.tools or [])
                return tool | {
                    "name": self.name,
                    "description": self.description or "",
                    "tools": tools,
                }
            case "custom":
                return tool | {"name": self.name, "format": self.format or _InputFormat("text")}
            case "tool_search":
                return tool | {"execution": self.execution, "parameters": self.parameters}
        return tool | {"name": self.name, "parameters": self.parameters, "strict": self.strict}


WireTools = Annotated[list[WireTool], Meta(max_length=MAX_TOOLS)]


def echo_tools(tools: list[WireTool]) -> list[Raw]:
    """Returns the tools as a reply repeats them, without those that were left out."""
    return [Raw(encode_given(tool.echo(), "tools")) for tool in tools if not tool.hosted_as]


class ToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "Annotated[list[ToolChoice], Meta(max_length=MAX_TOOLS)] | None" = None

    def echo(self) -> Json:
        if self.type == "allowed_tools":
            return {"type": self.type, "mode": self.mode, "tools": self.tools}
        if self.type in ("function", "custom"):
            return {"type": self.type, "name": self.name}
        return {"type": "allowed_tools", "mode": "required", "tools": [self]}


class Callee(NamedTuple):
    """A tool as the client knows it. A tool search has no name."""

    name: str | None
    namespace: str | None = None

    @property
    def stem(self) -> str:
        name = self.name or "tool_search"
        return f"{self.namespace}__{name}"[:_MAX_STEM] if self.namespace else name


class _Entry(NamedTuple):
    tool: WireTool
    param: str
    namespace_description: str | None


class Toolbox:
    """Holds a request's tools, and maps the client's names to the model's and back.

    `lists` has each list of tools, and the field that holds it. A tool in a later list replaces an
    earlier one of the same name.
    """

    def __init__(self, lists: Iterable[tuple[list[WireTool], str]]) -> None:
        self._entries: dict[Callee, _Entry] = {}
        self._left_out: set[str] = set()
        for tools, param in lists:
            self._add(tools, param)
        self._names = _distinct_names(self._entries)
        self._callees = {name: callee for callee, name in self._names.items()}
        if self._left_out:
            log.info("Left out hosted tools: %s", ", ".join(sorted(self._left_out)))

    def name_of(self, callee: Callee) -> str:
        """Returns the model's name for a tool. A history may call one that is offered no more."""
        return self._names.get(callee, callee.stem)

    def names_in(self, tools: list[WireTool]) -> list[str]:
        return [self.name_of(callee) for callee, _ in self._flattened(tools, "tools")]

    def called(self, name: str) -> tuple[str | None, Callee]:
        """Returns the type and the client's name of the tool that the model has called."""
        if not (callee := self._callees.get(name)):
            return "function", Callee(name)
        return self._entries[callee].tool.type, callee

    def functions(self) -> tuple[Tool, ...]:
        grammars, described = GrammarTranslator(), set[str | None]()
        functions = []
        for callee, (tool, param, about) in self._entries.items():
            paragraphs = [tool.description]
            if about and callee.namespace not in described:  # Once is enough, and it may be long.
                described.add(callee.namespace)
                paragraphs.append(f"About the {callee.namespace} tools: {about}")
            parameters, is_strict = tool.parameters, bool(tool.strict)
            if tool.type == "custom":
                pattern, rule = _input_rule(tool, param, grammars)
                # As a strict tool, it is refused if its pattern cannot be enforced.
                parameters, is_strict = input_parameters(pattern), True
                paragraphs.append(rule)
            description = "\n\n".join(filter(None, paragraphs))
            functions.append(Tool(self._names[callee], description, parameters, is_strict))
        return tuple(functions)

    def use(self, choice: ToolChoice, parallel: bool) -> ToolUse:
        if choice.type != "allowed_tools":
            return ToolUse("required", tuple(self._chosen(choice, "tool_choice")), parallel=False)
        allowed = enumerate(needed(choice.tools, "tool_choice.tools"))
        names = (n for i, each in allowed for n in self._chosen(each, f"tool_choice.tools[{i}]"))
        return ToolUse(
            needed(choice.mode, "tool_choice.mode"), tuple(dict.fromkeys(names)), parallel
        )

    def _chosen(self, choice: ToolChoice, param: str) -> list[str]:
        if choice.type == "tool_search" and Callee(None) in self._names:
            return [self._names[Callee(None)]]
        if choice.type not in ("function", "custom", "namespace"):
            refuse_tool_type(choice.type, f"{param}.type")
        name = needed(choice.name, f"{param}.name")
        if choice.type == "namespace":
            found = [callee for callee in self._names if callee.namespace == name]
        elif (exact := Callee(name, choice.namespace or None)) in self._names:
            found = [exact]
        else:  # The standard choice has no field for a namespace.
            found = [each for each in self._names if each.name == name and not choice.namespace]
            if len(found) > 1:
                message = f"Several namespaces have a tool named {name}; say which."
                raise RequestError(message, f"{param}.namespace")
        if not found:
            message = f"tool_choice names {name[:256]}, which is not in tools."
            raise RequestError(message, "tool_choice")
        return [self._names[callee] for callee in found]

    def _add(self, tools: list[WireTool], param: str) -> None:
        seen = set()
        for callee, entry in self._flattened(tools, param):
            if callee in seen:
                raise RequestError(f"Two tools are named {callee.stem}.", param)
            seen.add(callee)
            self._entries[callee] = entry
            if len(self._entries) > MAX_TOOLS:
                raise RequestError(f"A request may have {MAX_TOOLS} tools in all.", param)

    def _flattened(
        self, tools: list[WireTool], param: str, namespace: WireTool | None = None
    ) -> Iterator[tuple[Callee, _Entry]]:
        about = namespace.description if namespace else None
        for index, tool in enumerate(tools):
            place = f"{param}[{index}]"
            kind = needed(tool.type, f"{place}.type")
            if kind in ("function", "custom"):
                _check(tool, place)
                callee = Callee(tool.name, namespace.name if namespace else None)
                yield callee, _Entry(tool, place, about)
            elif namespace:
                raise RequestError("A namespace holds functions and custom tools.", f"{place}.type")
            elif hosted := tool.hosted_as:
                self._left_out.add(hosted)
            elif kind == "namespace":
                _check(tool, place)
                inner = needed(tool.tools, f"{place}.tools")
                yield from self._flattened(inner, f"{place}.tools", tool)
            elif kind == "tool_search":
                yield Callee(None), _Entry(tool, place, None)
            else:
                refuse_tool_type(kind, f"{place}.type")


def _check(tool: WireTool, param: str) -> None:
    """Checks a tool where the request has it, so that an error names that place."""
    if tool.input_schema is not None:
        raise RequestError("A tool's schema goes in parameters.", f"{param}.input_schema")
    function = Tool(needed(tool.name, f"{param}.name"), parameters=tool.parameters)
    check_tool(function, f"{param}.name", f"{param}.parameters")


def _distinct_names(callees: Iterable[Callee]) -> dict[Callee, str]:
    """A tool outside any namespace keeps its name. Another gets a number if its name is taken."""
    names: dict[Callee, str] = {}
    taken, tries = set[str](), Counter[str]()
    for callee in sorted(callees, key=lambda callee: callee.stem != callee.name):
        name = callee.stem
        while name in taken:
            tries[callee.stem] += 1
            name = f"{callee.stem}_{tries[callee.stem] + 1}"
        taken.add(name)
        names[callee] = name
    return names


def _input_rule(tool: WireTool, param: str, grammars: GrammarTranslator) -> tuple[str | None, str]:
    """Returns the pattern of a custom tool's input, and the words that tell the model of it."""
    rule = "Give the raw text as the string argument `input`."
    if not tool.format or tool.format.type == "text":
        return None, rule
    syntax = needed(tool.format.syntax, f"{param}.format.syntax")
    definition = needed(tool.format.definition, f"{param}.format.definition")
    try:
        pattern = grammars.pattern(syntax, definition)
    except GrammarError as error:
        message = f"The grammar of {tool.name} cannot be enforced: {error}."
        raise RequestError(message, f"{param}.format.definition") from error
    return pattern, f"{rule} It must match this {_SYNTAX_NAMES[syntax]}:\n{definition}"
