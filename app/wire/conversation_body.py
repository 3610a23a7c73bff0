"""What every format that sends a conversation shares: template variables and reasoning."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from app.wire.generation_body import Count, GenerationBody
from app.wire.tool_results import in_call_order
from app.wire.tools import check_tool_use
from app.wire.unsupported import refusal
from llm.errors import RequestError
from llm.frontend.request import Chat, Request, ToolUse

MAX_MESSAGES = 20_000

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# In tokens. The higher efforts set no limit.
_REASONING_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


class Thinking(Struct):
    """The `thinking` field of Messages, which several providers of chat completions took over."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None

    @property
    def budget(self) -> int | None:
        # between_tools asks for notes before calls, and no reasoning.
        return 0 if self.type in ("disabled", "between_tools") else self.budget_tokens


class ConversationBody(GenerationBody, kw_only=True):
    thinking_token_budget: Count | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: Any = None  # vLLM's. It changes only a request with images.

    def _chat_request(
        self,
        chat: Chat,
        tool_use: ToolUse,
        max_tokens: int | None,
        effort: Effort | None,
        thinking: Thinking | None = None,
        logprobs: int | None = None,
    ) -> Request:
        if len(chat.messages) > MAX_MESSAGES:
            raise RequestError(f"A conversation may have {MAX_MESSAGES} messages.", chat.param)
        self._refuse_zero("n_predict")
        if self.mm_processor_kwargs and chat.images:
            raise refusal("mm_processor_kwargs", ({},))
        check_tool_use(tool_use, chat.tools)
        if chat.ending == "continue" and (self.constraint() or tool_use.mode == "required"):
            message = "A message cannot be continued under a constraint or a required call."
            raise RequestError(message, chat.param)
        chat = replace(chat, messages=tuple(in_call_order(chat.messages, chat.param)))
        budget = self._reasoning_budget(effort, thinking.budget if thinking else None)
        variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
        if thinking and budget != 0:  # Some templates think only when they are told to.
            variables["enable_thinking"] = True
        variables |= (self.chat_template_kwargs or {}) | chat.template_variables
        return self._request(
            max_tokens,
            prompts=(replace(chat, template_variables=variables, template=self.chat_template),),
            tool_use=tool_use,
            reasoning_budget=budget,
            logprobs=logprobs,
        )

    def _refuse_zero(self, *token_limits: str) -> None:
        for name in token_limits:
            if getattr(self, name) == 0:
                raise RequestError(f"{name} must be at least 1, or -1 for no limit.", name)

    def _reasoning_budget(self, effort: Effort | None, thinking_tokens: int | None) -> int | None:
        """The tightest of the ways to ask."""
        is_off = (self.chat_template_kwargs or {}).get("enable_thinking") is False
        by_effort = _REASONING_BUDGETS.get(effort or "")
        budgets = (0 if is_off else None, by_effort, thinking_tokens, self.thinking_token_budget)
        return min((budget for budget in budgets if budget is not None), default=None)
