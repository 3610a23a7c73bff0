"""Decodes the body of POST /v1/responses."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from app.wire import unsupported
from app.wire.constraints import ANY_OBJECT
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort
from app.wire.decoding import decode_body
from app.wire.generation_body import LogprobCount, Positive
from app.wire.messages import needed
from app.wire.reply import Json
from app.wire.responses.items import Item, as_turns, read_items
from app.wire.responses.store import Shelf
from app.wire.tools import MAX_TOOLS, check_tools, refuse_tool_type
from llm.errors import RequestError
from llm.frontend.request import Chat, Constraint, Message, Request, Tool, ToolUse

_UNSUPPORTED = unsupported.Unsupported(
    unsupported.NOT_IN_RESPONSES
    | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "max_tokens": (),
        "messages": (),
        "prompt": (),
        "truncation": ("disabled",),
    }
)
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_schema: Any = None  # Anthropic's name for the parameters.

    def read(self, param: str) -> Tool:
        if self.type != "function":
            refuse_tool_type(self.type, f"{param}.type")
        if self.input_schema is not None:
            raise RequestError("A tool's schema goes in parameters.", f"{param}.input_schema")
        name = needed(self.name, f"{param}.name")
        return Tool(name, self.description, self.parameters, bool(self.strict))

    def echo(self) -> Json:
        fields = ("type", "name", "description", "parameters", "strict")
        return {field: getattr(self, field) for field in fields}


class _ToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[_ToolChoice] | None" = None

    def read(self, parallel: bool) -> ToolUse:
        if self.type != "allowed_tools":
            return ToolUse("required", (self._function("tool_choice"),), parallel=False)
        allowed = enumerate(needed(self.tools, "tool_choice.tools"))
        names = tuple(each._function(f"tool_choice.tools[{i}]") for i, each in allowed)
        return ToolUse(needed(self.mode, "tool_choice.mode"), names, parallel)

    def echo(self) -> Json:
        if self.type == "allowed_tools":
            return {"type": self.type, "mode": self.mode, "tools": self.tools}
        return {"type": self.type, "name": self.name}

    def _function(self, param: str) -> str:
        return _Tool(self.type, self.name).read(param).name


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def echo(self) -> "_Format":
        if self.type == "json_schema":
            return msgspec.structs.replace(self, name=self.name or "reply")
        return _Format(self.type)


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None
    type: str | None = None  # Of a format that is one level too high.


class _Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(ConversationBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: _Metadata | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None

    def conversation(self, shelf: Shelf) -> list[Message]:
        """Returns the stored and the new messages. Instructions are not passed to later turns."""
        before = shelf.conversation(self.previous_response_id) if self.previous_response_id else []
        if isinstance(self.input, str):
            return [*before, Message("user", self.input)]
        return [*before, *read_items(self.input or [], shelf.item)]

    def to_request(self, conversation: list[Message]) -> Request:
        if self.text and self.text.verbosity not in (None, "medium"):
            raise unsupported.refusal("text.verbosity", ("medium",))
        if self.text and self.text.type not in (None, "text"):
            raise RequestError("A format goes in text.format.", "text.type")
        system = [Message("system", self.instructions)] if self.instructions else []
        if not (messages := (*system, *as_turns(conversation))):
            raise RequestError("Give some input.", "input")
        tools = tuple(tool.read(f"tools[{i}]") for i, tool in enumerate(self.tools or []))
        check_tools(tools, "name", "parameters")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        return self._chat_request(
            Chat(messages, tools, param="input"),
            self._tool_use(),
            self.max_output_tokens,
            self.reasoning.effort if self.reasoning else None,
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
        )

    def echo(self) -> Json:
        """Returns the request's fields that a response repeats."""
        repeated = ("instructions", "previous_response_id", "max_output_tokens", "top_logprobs")
        choice = self.tool_choice or "auto"
        return {name: getattr(self, name) for name in (*repeated, "temperature", "top_p")} | {
            "metadata": self.metadata or {},
            "tools": [tool.echo() for tool in self.tools or []],
            "tool_choice": choice if isinstance(choice, str) else choice.echo(),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": self._format().echo()},
            "reasoning": self.reasoning or _Reasoning(),
            "truncation": "disabled",
        }

    def _tool_use(self) -> ToolUse:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        return ToolUse(choice, None, parallel) if isinstance(choice, str) else choice.read(parallel)

    def _format(self) -> _Format:
        return (self.text.format if self.text else None) or _Format("text")

    def _own_constraints(self) -> list[Constraint]:
        match given := self._format():
            case _Format("json_object"):
                return [Constraint("json", given.schema or ANY_OBJECT, "text.format")]
            case _Format("json_schema"):
                schema = needed(given.schema, "text.format.schema")
                return [Constraint("json", schema, "text.format", is_strict=bool(given.strict))]
        return []


def decode_responses(data: bytes) -> ResponsesBody:
    body = decode_body(data, ResponsesBody)
    _UNSUPPORTED.refuse(data)
    return body
