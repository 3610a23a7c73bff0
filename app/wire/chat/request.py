"""Decodes the body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from app.wire import unsupported
from app.wire.chat.messages import WireMessage, read_messages
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort, Thinking
from app.wire.decoding import decode_body
from app.wire.generation_body import LogprobCount, TokenLimit
from app.wire.tools import (
    WireFunctionChoice,
    WireFunctions,
    WireToolChoice,
    WireTools,
    check_tool_use,
    read_functions,
    read_tool_use,
    read_tools,
)
from llm.errors import RequestError
from llm.frontend.request import Chat, Request, Tool


class ChatBody(ConversationBody, kw_only=True):
    messages: Annotated[list[WireMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: WireTools | None = None
    tool_choice: WireToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: WireFunctions | None = None
    function_call: WireFunctionChoice | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    thinking: Thinking | bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._refuse_zero("max_tokens", "max_completion_tokens")
        chat = Chat(
            messages=read_messages(self.messages),
            tools=self._tools(),
            ending=self._ending(),
            template_variables={"documents": self.documents} if self.documents else {},
        )
        # A legacy reply has room for one call.
        parallel = self.parallel_tool_calls is not False and not self.functions
        tool_use = read_tool_use(self.tool_choice or self.function_call or "auto", parallel)
        if not self.tool_choice:
            check_tool_use(tool_use, chat.tools, field="function_call")
        return self._chat_request(
            chat,
            tool_use,
            self.max_completion_tokens or self.max_tokens,
            self.reasoning_effort,
            self._thinking(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def _thinking(self) -> Thinking | None:
        if isinstance(self.thinking, bool):
            return Thinking("enabled" if self.thinking else "disabled")
        return self.thinking

    def _tools(self) -> tuple[Tool, ...]:
        if self.functions and self.tools:
            raise RequestError("functions is the legacy form of tools; give one.", "functions")
        return read_functions(self.functions) if self.functions else read_tools(self.tools or [])

    def _ending(self) -> Literal["new_reply", "continue", "none"]:
        if not self.continue_final_message:
            return "none" if self.add_generation_prompt is False else "new_reply"
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise RequestError(f"{param} and add_generation_prompt cannot both be true.", param)
        if self.messages[-1].role != "assistant":
            raise RequestError(f"{param} needs the last message to be the assistant's.", param)
        return "continue"


def decode_chat(data: bytes) -> ChatBody:
    body = decode_body(data, ChatBody)
    unsupported.CHAT.refuse(data)
    return body
