"""A conversation's content blocks, as Anthropic's API writes them."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from app.wire.messages import Part, join_result, needed
from llm.errors import RequestError
from llm.frontend.request import Message, ToolCall


class _Block(Part):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    # A server tool's result has an object here, and is refused by its type.
    content: str | list[Part] | dict[str, Any] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]
    clear_at: Literal["never", "next_user_message"] | None = None
    tool_calls: list[Any] | None = None  # Of chat completions, and refused.


class _Placed(NamedTuple):
    block: _Block
    param: str


def read_turns(turns: list[Turn]) -> Iterator[Message]:
    """Turns of one role in a row are one turn."""
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
    shown = (
        (index, turn)
        for index, turn in enumerate(turns)
        if not (
            turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user
        )
    )
    for role, run in groupby(shown, lambda numbered: numbered[1].role):
        blocks = [placed for index, turn in run for placed in _blocks_of(turn, index)]
        if role == "assistant":
            yield _reply(blocks)
        else:
            yield from _results_and_text(role, blocks)


def _blocks_of(turn: Turn, index: int) -> list[_Placed]:
    if turn.tool_calls:
        raise RequestError("Send each call as a tool_use block.", f"messages[{index}].tool_calls")
    param = f"messages[{index}].content"
    if isinstance(turn.content, str):
        return [_Placed(_Block("text", turn.content), param)]
    if not turn.content and turn.role != "assistant":
        raise RequestError(f"A {turn.role} message needs content.", param)
    return [_Placed(block, f"{param}[{i}]") for i, block in enumerate(turn.content)]


def _reply(blocks: list[_Placed]) -> Message:
    texts, thoughts, calls = [], [], []
    for block, param in blocks:
        if block.type == "tool_use":
            arguments = json.dumps(block.input or {}, ensure_ascii=False)
            calls.append(ToolCall(block.id or "", needed(block.name, f"{param}.name"), arguments))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking)
        else:
            texts.append(block.read(param))
    reasoning = "\n".join(filter(None, thoughts)) or None
    return Message("assistant", "\n".join(texts), tool_calls=tuple(calls), reasoning=reasoning)


def _results_and_text(role: str, blocks: list[_Placed]) -> Iterator[Message]:
    for is_result, run in groupby(blocks, lambda placed: placed.block.type == "tool_result"):
        if is_result:
            yield from (_result(*placed) for placed in run)
        else:
            yield Message(role, "\n".join(block.read(param) for block, param in run))


def _result(block: _Block, param: str) -> Message:
    if isinstance(block.content, dict):
        raise RequestError("A tool's result is text, or a list of blocks.", f"{param}.content")
    text = join_result(block.content or "", f"{param}.content")
    call_id = needed(block.tool_use_id, f"{param}.tool_use_id")
    # Templates have no field for a failure.
    return Message("tool", f"Error: {text}" if block.is_error else text, tool_call_id=call_id)
