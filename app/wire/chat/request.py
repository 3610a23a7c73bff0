"""Decodes the body of POST /v1/chat/completions."""

from typing import Annotated, Literal

from msgspec import Meta

from app.wire import unsupported
from app.wire.conversation_body import MAX_MESSAGES, ConversationBody, Effort
from app.wire.decoding import decode_body
from app.wire.generation_body import LogprobCount, Positive
from app.wire.messages import WireMessage
from app.wire.tools import WireToolChoice, WireTools, read_tool_use, read_tools
from llm.errors import RequestError
from llm.frontend.request import Chat, Request


class ChatBody(ConversationBody, kw_only=True):
    messages: Annotated[list[WireMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: WireTools | None = None
    tool_choice: WireToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = tuple(m.to_message(f"messages[{i}]") for i, m in enumerate(self.messages))
        return self._chat_request(
            Chat(messages, read_tools(self.tools or []), self._ending()),
            read_tool_use(self.tool_choice or "auto", self.parallel_tool_calls is not False),
            self.max_completion_tokens or self.max_tokens,
            self.reasoning_effort,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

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
