"""Applies `context_management`: clears old thinking and old tool results from a conversation."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from app.wire.generation_body import Count
from app.wire.reply import Json
from llm.frontend.request import Chat, Message, Request

# Each edit tokenizes the conversation once more.
MAX_EDITS = 8
CLEARED_RESULT = "[This result was cleared to save context.]"

_Messages = tuple[Message, ...]
CountTokens = Callable[[Request], Awaitable[int]]


class _Amount(Struct):
    value: Count


class _InputTokens(_Amount, tag="input_tokens"):
    pass


class _ToolUses(_Amount, tag="tool_uses"):
    pass


class _ThinkingTurns(_Amount, tag="thinking_turns"):
    pass


class _AllTurns(Struct, tag="all"):
    pass


class _Clearing(NamedTuple):
    """What an edit would make of a conversation, and the token counts on which that depends."""

    messages: _Messages
    counts: dict[str, int]
    above_tokens: int = 0
    at_least_tokens: int = 0


class _ClearThinking(Struct, tag="clear_thinking_20251015"):
    keep: Literal["all"] | _AllTurns | _ThinkingTurns | None = None

    def clear(self, messages: _Messages) -> _Clearing | None:
        keep = self.keep or _ThinkingTurns(1)
        if not isinstance(keep, _ThinkingTurns):
            return None
        # A turn lasts through all its tool calls, until the user speaks again.
        turns: list[list[int]] = [[]]
        for index, message in enumerate(messages):
            if message.reasoning:
                turns[-1].append(index)
            elif message.role == "user":
                turns.append([])
        turns = [turn for turn in turns if turn]
        old = turns[: max(len(turns) - keep.value, 0)]
        edited = list(messages)
        for index in (index for turn in old for index in turn):
            edited[index] = replace(messages[index], reasoning=None)
        return _Clearing(tuple(edited), {"cleared_thinking_turns": len(old)}) if old else None


class _Use(NamedTuple):
    """A call and its result, by their places in the conversation."""

    name: str
    reply: int
    call: int
    result: int


class _ClearToolUses(Struct, tag="clear_tool_uses_20250919"):
    trigger: _InputTokens | _ToolUses | None = None
    keep: _ToolUses | None = None
    clear_at_least: _InputTokens | None = None
    exclude_tools: frozenset[str] | None = None
    clear_tool_inputs: bool | frozenset[str] | None = None

    def clear(self, messages: _Messages) -> _Clearing | None:
        trigger, keep = self.trigger or _InputTokens(100_000), self.keep or _ToolUses(3)
        uses = _tool_uses(messages)
        if isinstance(trigger, _ToolUses) and len(uses) <= trigger.value:
            return None
        old = uses[: max(len(uses) - keep.value, 0)]
        if not (old := [use for use in old if use.name not in (self.exclude_tools or ())]):
            return None
        return _Clearing(
            messages=self._without(messages, old),
            counts={"cleared_tool_uses": len(old)},
            above_tokens=trigger.value if isinstance(trigger, _InputTokens) else 0,
            at_least_tokens=self.clear_at_least.value if self.clear_at_least else 0,
        )

    def _without(self, messages: _Messages, uses: list[_Use]) -> _Messages:
        edited, inputs = list(messages), self.clear_tool_inputs
        calls = [list(message.tool_calls) for message in messages]
        for use in uses:
            edited[use.result] = replace(messages[use.result], content=CLEARED_RESULT, images=())
            if use.name in inputs if isinstance(inputs, frozenset) else inputs:
                calls[use.reply][use.call] = replace(calls[use.reply][use.call], arguments="{}")
        pairs = zip(edited, calls, strict=True)
        return tuple(replace(message, tool_calls=tuple(its)) for message, its in pairs)


class ContextManagement(Struct):
    edits: Annotated[list[_ClearThinking | _ClearToolUses], Meta(max_length=MAX_EDITS)] | None = (
        None
    )


class Edited(NamedTuple):
    request: Request
    applied_edits: list[Json]
    tokens: int | None  # Of the edited request, if they were counted.


async def apply_edits(
    asked: ContextManagement,
    request: Request,
    *,
    count: CountTokens,
    offload: Callable[[Callable[[], _Clearing | None]], Awaitable[_Clearing | None]],
    tokens: int | None = None,
) -> Edited:
    """Applies the edits in order. Tokens are counted only if an edit finds something to clear.

    `offload` runs work that grows with the conversation. `tokens` is the request's count, if known.
    """
    applied = []
    for edit in asked.edits or []:
        [chat] = request.prompts
        assert isinstance(chat, Chat)
        if not (clearing := await offload(partial(edit.clear, chat.messages))):
            continue
        tokens = tokens or await count(request)
        if tokens <= clearing.above_tokens:
            continue
        edited = replace(request, prompts=(replace(chat, messages=clearing.messages),))
        after = await count(edited)
        # A result can be shorter than the note that takes its place.
        if (cleared := max(tokens - after, 0)) >= clearing.at_least_tokens:
            request, tokens = edited, after
            kind = edit.__struct_config__.tag
            applied.append({"type": kind, **clearing.counts, "cleared_input_tokens": cleared})
    return Edited(request=request, applied_edits=applied, tokens=tokens)


def _tool_uses(messages: _Messages) -> list[_Use]:
    """Pairs each result with the latest call of its id, since some clients reuse ids."""
    uses, calls = [], {}
    for index, message in enumerate(messages):
        for place, call in enumerate(message.tool_calls):
            calls[call.id] = (call.name, index, place)
        if message.role == "tool" and message.tool_call_id in calls:
            name, reply, place = calls[message.tool_call_id]
            uses.append(_Use(name=name, reply=reply, call=place, result=index))
    return uses
