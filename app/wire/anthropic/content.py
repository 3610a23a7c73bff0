"""Turns a conversation of content blocks into a chat's messages."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from app.wire.anthropic.blocks import Block
from app.wire.anthropic.tools import ToolChange
from app.wire.conversation_body import Effort
from app.wire.messages import arguments_text, join_pieces, needed
from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.request import Message, ToolCall


class _TurnConfig(Struct):
    effort: Effort | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: _TurnConfig | None = None
    tool_calls: list[Any] | None = None  # Of chat completions, and refused.

    @property
    def effort(self) -> Effort | None:
        return self.output_config.effort if self.output_config and self.role == "system" else None


class _Placed(NamedTuple):
    block: Block
    param: str


def read_turns(turns: list[Turn]) -> Iterator[Message]:
    """Turns of one role in a row are one turn."""
    for role, run in groupby(_shown(turns), lambda turn: turn[0]):
        blocks = (placed for _, each in run for placed in each)
        if role == "assistant":
            yield _reply(blocks)
        else:
            yield from _results_and_text(role, blocks)


def tool_changes(turns: list[Turn]) -> Iterator[ToolChange]:
    for index, turn in enumerate(turns):
        for block, param in _blocks_of(turn, index):
            yield from block.tool_changes(param)


def _shown(turns: list[Turn]) -> Iterator[tuple[str, Iterator[_Placed]]]:
    """Yields the role and the blocks of each turn that the model sees."""
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        blocks = (placed for placed in _blocks_of(turn, index) if placed.block.is_shown)
        is_cleared = turn.clear_at == "next_user_message" and index < last_user
        if turn.role != "system":
            yield turn.role, blocks
        elif (first := next(blocks, None)) and not is_cleared:
            yield turn.role, chain([first], blocks)


def _blocks_of(turn: Turn, index: int) -> Iterable[_Placed]:
    stop_if_abandoned()
    if turn.tool_calls:
        raise RequestError("Send each call as a tool_use block.", f"messages[{index}].tool_calls")
    param = f"messages[{index}].content"
    if turn.effort and not turn.content:
        return []
    content = needed(turn.content, param)
    if isinstance(content, str):
        return [_Placed(Block("text", content), param)]
    if not content and turn.role != "assistant":
        raise RequestError(f"A {turn.role} message needs content.", param)
    return (_Placed(block, f"{param}[{i}]") for i, block in enumerate(content))


def _reply(blocks: Iterable[_Placed]) -> Message:
    texts, thoughts, calls = [], [], []
    for block, param in blocks:
        if block.type == "tool_use":
            arguments = arguments_text(block.input or {}, f"{param}.input")
            calls.append(ToolCall(block.id or "", needed(block.name, f"{param}.name"), arguments))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking)
        else:
            texts.append(block.read(param))
    reasoning = "\n".join(filter(None, thoughts)) or None
    return Message("assistant", "\n".join(texts), tool_calls=tuple(calls), reasoning=reasoning)


def _results_and_text(role: str, blocks: Iterable[_Placed]) -> Iterator[Message]:
    for is_result, run in groupby(blocks, lambda placed: placed.block.type == "tool_result"):
        if not is_result:
            text, images = join_pieces(
                (block.image(param) if role == "user" else None) or block.read(param)
                for block, param in run
            )
            yield Message(role, text, images=images)
            continue
        for block, param in run:
            call_id = needed(block.tool_use_id, f"{param}.tool_use_id")
            text, images = block.result(param)
            yield Message("tool", text, tool_call_id=call_id, images=images)
