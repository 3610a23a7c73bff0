"""Decodes the body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from app.wire import unsupported
from app.wire.decoding import decode_body
from app.wire.generation_body import Count, GenerationBody, LogprobCount, Positive
from app.wire.messages import WireMessage
from app.wire.tools import WireToolChoice, WireTools, read_tool_use, read_tools
from llm.errors import RequestError
from llm.request import Chat, Request

MAX_MESSAGES = 20_000
# In tokens. The higher efforts set no limit.
_REASONING_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[WireMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: WireTools | None = None
    tool_choice: WireToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    thinking_token_budget: Count | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat, parallel = self._chat(), self.parallel_tool_calls is not False
        return self._request(
            self.max_completion_tokens or self.max_tokens,
            prompts=(chat,),
            tool_use=read_tool_use(self.tool_choice or "auto", parallel, chat.tools),
            reasoning_budget=self._reasoning_budget(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def _chat(self) -> Chat:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Chat(
            messages=tuple(m.to_message(f"messages[{i}]") for i, m in enumerate(self.messages)),
            tools=read_tools(self.tools or []),
            ending=self._ending(),
            template_variables=effort | (self.chat_template_kwargs or {}),
            template=self.chat_template,
        )

    def _ending(self) -> Literal["new_reply", "continue", "none"]:
        if not self.continue_final_message:
            return "none" if self.add_generation_prompt is False else "new_reply"
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise RequestError(f"{param} and add_generation_prompt cannot both be true.", param)
        if self.messages[-1].role != "assistant":
            raise RequestError(f"{param} needs the last message to be the assistant's.", param)
        if self.constraint() or self.tool_choice not in (None, "auto", "none"):
            raise RequestError(f"{param} cannot go with a constraint or a required call.", param)
        return "continue"

    def _reasoning_budget(self) -> int | None:
        """The tightest of the three ways to ask."""
        is_off = (self.chat_template_kwargs or {}).get("enable_thinking") is False
        by_effort = _REASONING_BUDGETS.get(self.reasoning_effort or "")
        budgets = (0 if is_off else None, by_effort, self.thinking_token_budget)
        return min((budget for budget in budgets if budget is not None), default=None)


def decode_chat(data: bytes) -> ChatBody:
    body = decode_body(data, ChatBody)
    unsupported.CHAT.refuse(data)
    return body
