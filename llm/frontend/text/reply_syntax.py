"""Works out which markup the reply to a chat may hold."""

from collections.abc import Sequence
from dataclasses import replace

from llm.frontend.request import Chat, Request, Tool, ToolUse
from llm.frontend.syntax.formats import AnswerFormat, ReplySyntax
from llm.frontend.text.template import ChatTemplate
from llm.frontend.text.vocabulary import Vocabulary

# Enough of the prompt's end to hold any marker that is spelt out.
_TAIL_TOKENS = 32


def reply_syntax(
    request: Request,
    chat: Chat,
    template: ChatTemplate,
    prompt: Sequence[int],
    vocabulary: Vocabulary,
) -> ReplySyntax:
    tail = vocabulary.tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False)
    use = request.tool_use
    is_steered = request.reasoning_budget == 0 or bool(request.constraint) or use.mode == "required"
    syntax = _text_syntax(chat, template, tail.rstrip(), is_steered)
    tools = _offered_tools(chat, use)
    added, ids = template.call_tokens if tools else template.text_tokens, vocabulary.control_tokens
    tokens = tuple(text for text in added if ids.get(text, vocabulary.size) < vocabulary.size)
    if not tools:
        return replace(syntax, tokens=tokens)
    return replace(
        syntax,
        calls=template.calls if use.parallel else replace(template.calls, separators=()),
        tools=tools,
        must_call=use.mode == "required",
        text_before_calls=use.mode == "auto" and not request.constraint,
        tokens=tokens,
    )


def _offered_tools(chat: Chat, use: ToolUse) -> tuple[Tool, ...]:
    if use.mode == "none":
        return ()
    return tuple(tool for tool in chat.tools if use.only is None or tool.name in use.only)


def _text_syntax(chat: Chat, template: ChatTemplate, tail: str, is_steered: bool) -> ReplySyntax:
    """A model may think although its prompt has closed the reasoning, unless it is steered."""
    reasoning, answer = template.reasoning, template.answer
    if chat.ending != "continue":
        is_open = reasoning is not None and tail.endswith(reasoning.opener)
        is_closed = reasoning and not reasoning.reopens_turn and tail.endswith(reasoning.closer)
        reasoning = None if is_closed and is_steered else reasoning
    else:
        begun = chat.messages[-1].content
        is_open = reasoning is not None and begun.rfind(reasoning.opener) > begun.rfind(
            reasoning.closer
        )
        if not is_open:
            reasoning, answer = None, AnswerFormat(closer=answer.closer)
    return ReplySyntax(reasoning=reasoning, starts_thinking=is_open, answer=answer)
