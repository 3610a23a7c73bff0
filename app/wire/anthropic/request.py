"""Decodes the bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from app.wire import unsupported
from app.wire.anthropic.content import Turn, read_turns, tool_changes
from app.wire.anthropic.context_edits import ContextManagement
from app.wire.anthropic.tools import ToolChoice, WireTool, offered_tools
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort, Thinking
from app.wire.decoding import decode_body
from app.wire.generation_body import Stops, TokenLimit
from app.wire.messages import Part, without_billing_header
from app.wire.tools import MAX_TOOLS
from llm.errors import RequestError
from llm.frontend.request import Chat, Constraint, Message, Request, ToolUse


class _Thinking(Thinking):
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(ConversationBody, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: TokenLimit | None = None
    system: str | list[Part] | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[WireTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # The older place of output_config.format.
    context_management: ContextManagement | None = None

    @property
    def hides_thinking(self) -> bool:
        """Updates and titles are shown in place of the reasoning, and no model here writes them."""
        return bool(self.thinking and self.thinking.display not in (None, "summarized"))

    def to_request(self) -> Request:
        variables = self.chat_template_kwargs or {}
        is_asked = self.thinking_token_budget or variables.get("enable_thinking")
        thinking = self.thinking or _Thinking("adaptive" if is_asked else "disabled")
        self._refuse_zero("max_tokens")
        tool_use = self.tool_choice.read() if self.tool_choice else ToolUse()
        chat = self._chat(tool_use)
        request = self._chat_request(chat, tool_use, self.max_tokens, self._effort(), thinking)
        return replace(request, stop=tuple(self.stop_sequences or ()))

    def _effort(self) -> Effort | None:
        """A system message in the conversation can change the request's effort."""
        requested = self.output_config.effort if self.output_config else None
        return next((turn.effort for turn in reversed(self.messages) if turn.effort), requested)

    def _system(self) -> list[Message]:
        parts = [Part("text", self.system)] if isinstance(self.system, str) else self.system or []
        texts = (part.read(f"system[{i}]") for i, part in enumerate(parts))
        text = "\n".join(filter(None, map(without_billing_header, texts)))
        return [Message("system", text)] if text else []

    def _chat(self, tool_use: ToolUse) -> Chat:
        if not (messages := [*self._system(), *read_turns(self.messages)]):
            raise RequestError("No message has anything for the model to read.", "messages")
        called = (call.name for message in messages for call in message.tool_calls)
        tools = offered_tools(self.tools or [], tool_changes(self.messages), called, tool_use)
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
