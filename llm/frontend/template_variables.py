"""Gives a chat its template variables: the server's defaults, under the request's own."""

from typing import Any

from msgspec.structs import replace

from llm.errors import LoadError, RequestError
from llm.frontend.request import Chat, Message, Request
from llm.frontend.text.prompt import ChatEncoder

_SWITCH = "enable_thinking"


def with_template_variables(request: Request, defaults: dict[str, Any]) -> Request:
    """Also keeps the reasoning budget and the template's thinking switch in agreement."""
    prompts, budget = list(request.prompts), request.reasoning_budget
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, Chat):
            variables = defaults | _switch(request, prompt, defaults) | prompt.template_variables
            prompts[index] = replace(prompt, template_variables=variables)
            budget = 0 if variables.get(_SWITCH) is False else budget
    return replace(request, prompts=tuple(prompts), reasoning_budget=budget)


def _switch(request: Request, chat: Chat, defaults: dict[str, Any]) -> dict[str, Any]:
    """A request that asks for reasoning, or for none, overrules the server's default."""
    if request.reasoning_budget == 0:
        return {_SWITCH: False}
    asks = request.reasoning_budget or "reasoning_effort" in chat.template_variables
    return {_SWITCH: True} if asks and _SWITCH in defaults else {}


def check_template_defaults(encoder: ChatEncoder, defaults: dict[str, Any]) -> None:
    """Refuses at the start what would fail every chat."""
    if encoder.template is None:
        raise LoadError("default-chat-template-kwargs is given, but there is no chat template")
    refusal = _refusal(encoder, defaults)
    # A valid template may refuse this particular chat, whatever its variables.
    if refusal and refusal != _refusal(encoder, {}):
        raise LoadError(f"default-chat-template-kwargs: {refusal}")


def _refusal(encoder: ChatEncoder, variables: dict[str, Any]) -> str | None:
    chat = Chat((Message("user", "Hi"),), template_variables=variables)
    try:
        encoder.encode(chat, encoder.template_for(chat))
    except RequestError as error:
        return str(error)
    return None
