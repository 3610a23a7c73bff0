"""Decodes the bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from app.wire import unsupported
from app.wire.anthropic.content import Turn, read_turns
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort
from app.wire.decoding import decode_body
from app.wire.generation_body import Count, Positive, Stops
from app.wire.messages import Part, join_parts, needed
from app.wire.tools import MAX_TOOLS, check_tools, refuse_tool_type
from llm.errors import RequestError
from llm.frontend.request import Chat, Constraint, Message, Request, Tool, ToolUse


class _Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None

    def read(self, param: str) -> Tool:
        if self.type == "function":
            message = "This is OpenAI's shape of a tool. Here it has name and input_schema."
            raise RequestError(message, f"{param}.type")
        if self.allowed_callers is not None and "direct" not in self.allowed_callers:
            raise unsupported.refusal(f"{param}.allowed_callers", (["direct"],))
        if self.defer_loading:
            raise unsupported.refusal(f"{param}.defer_loading", (False,))
        if self.type not in (None, "custom"):
            refuse_tool_type(self.type, f"{param}.type")
        schema = needed(self.input_schema, f"{param}.input_schema")
        if self.input_examples:
            schema = schema | {"examples": self.input_examples}
        return Tool(needed(self.name, f"{param}.name"), self.description, schema, bool(self.strict))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def read(self) -> ToolUse:
        if self.type == "tool":
            return ToolUse("required", (needed(self.name, "tool_choice.name"),), parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolUse("required" if self.type == "any" else self.type, None, parallel)


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(ConversationBody, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Positive | None = None
    system: str | list[Part] | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # The older place of output_config.format.

    @property
    def hides_thinking(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    def to_request(self) -> Request:
        variables = self.chat_template_kwargs or {}
        is_asked = self.thinking_token_budget or variables.get("enable_thinking")
        thinking = self.thinking or _Thinking("adaptive" if is_asked else "disabled")
        if thinking.display not in (None, "summarized", "omitted"):
            raise unsupported.refusal("thinking.display", ("summarized", "omitted"))
        request = self._chat_request(
            self._chat(),
            self.tool_choice.read() if self.tool_choice else ToolUse(),
            self.max_tokens,
            self.output_config.effort if self.output_config else None,
            0 if thinking.type == "disabled" else thinking.budget_tokens,
        )
        return replace(request, stop=tuple(self.stop_sequences or ()))

    def _chat(self) -> Chat:
        system = join_parts(self.system or "", "system")
        messages = [*[Message("system", system)] * bool(system), *read_turns(self.messages)]
        tools = tuple(tool.read(f"tools[{i}]") for i, tool in enumerate(self.tools or []))
        check_tools(tools, "name", "input_schema")
        if len(messages) > 1 and messages[-1] == Message("assistant", ""):
            messages.pop()
        is_begun = messages[-1].role == "assistant" and not messages[-1].tool_calls
        return Chat(tuple(messages), tools, "continue" if is_begun else "new_reply")

    def _own_constraints(self) -> list[Constraint]:
        formats = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        return [Constraint("json", each.schema, param) for param, each in formats.items() if each]


def decode_messages(data: bytes) -> MessagesBody:
    body = decode_body(data, MessagesBody)
    unsupported.MESSAGES.refuse(data)
    return body
