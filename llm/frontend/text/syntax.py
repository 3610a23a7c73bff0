"""Works out which markup the reply to a chat may hold."""

from dataclasses import replace

from llm.frontend.request import Chat, Request, Tool, ToolUse
from llm.frontend.text.formats import TAGGED_JSON, ReplySyntax, ToolFormat
from llm.frontend.text.template import ChatTemplate


def tool_format_of(template: ChatTemplate) -> ToolFormat:
    return template.tool_format or TAGGED_JSON


def offered_tools(chat: Chat, use: ToolUse) -> tuple[Tool, ...]:
    if use.mode == "none":
        return ()
    return tuple(tool for tool in chat.tools if use.only is None or tool.name in use.only)


def reply_syntax(request: Request, chat: Chat, template: ChatTemplate, tail: str) -> ReplySyntax:
    """Returns the markup that the reply may hold. `tail` is the end of the rendered prompt."""
    syntax = _reasoning_syntax(chat, template, tail.rstrip())
    use = request.tool_use
    if not (tools := offered_tools(chat, use)):
        return syntax
    calls = tool_format_of(template)
    return replace(
        syntax,
        calls=calls if use.parallel else replace(calls, separator=None),
        tool_names=tuple(tool.name for tool in tools),
        must_call=use.mode == "required",
        text_before_calls=use.mode == "auto" and bool(calls.opener) and not request.constraint,
    )


def _reasoning_syntax(chat: Chat, template: ChatTemplate, tail: str) -> ReplySyntax:
    if not (reasoning := template.reasoning):
        return ReplySyntax()
    if chat.ending == "continue":
        begun = chat.messages[-1].content
        is_open = begun.rfind(reasoning.opener) > begun.rfind(reasoning.closer)
        is_over = not is_open
    else:
        is_open, is_over = tail.endswith(reasoning.opener), tail.endswith(reasoning.closer)
    return ReplySyntax(reasoning=None if is_over else reasoning, starts_thinking=is_open)
