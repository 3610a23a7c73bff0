"""Renders events as one of Anthropic's messages, or as its stream."""

from collections.abc import Iterator

import msgspec

from app.wire.blocks import Block, BlockReply
from app.wire.reply import Json, ReplyName
from llm.frontend.events import Logprobs

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(
        self, name: ReplyName, hides_thinking: bool, applied_edits: list[Json] | None
    ) -> None:
        """`applied_edits` is None if the request has no `context_management`."""
        super().__init__(name)
        report = {"context_management": {"applied_edits": applied_edits}}
        self._edits = {} if applied_edits is None else report
        self._hides_thinking = hides_thinking
        # Nothing checks it, but clients drop a thought that has none.
        self._signature = name.request_id

    def whole(self) -> Json:
        return {
            "id": f"msg_{self._name.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._name.model,
            "content": list(map(self._content, self._blocks)),
            **self._stop(),
            "usage": self._counts(),
            **self._edits,
        }

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def _open(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._hides_thinking):
            yield _delta(block, *_DELTAS[block.kind], text)

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self._signature)
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._counts(),
        } | self._edits
        yield {"type": "message_stop"}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._hides_thinking else block.text
            signature = self._signature if block.parts else ""
            return {"type": "thinking", "thinking": thinking, "signature": signature}
        call_id = f"toolu_{self._name.request_id}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.tool, "input": _input(block.text)}

    def _stop(self) -> Json:
        if not (finished := self._finished):
            return {"stop_reason": None, "stop_sequence": None}
        reason = "stop_sequence" if finished.stop else _STOP_REASONS[finished.reason]
        return {"stop_reason": reason, "stop_sequence": finished.stop}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    delta = {"type": kind, field: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> msgspec.Raw | Json:
    """Empty while the arguments are not whole, as when the token limit has cut them."""
    try:
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return {}
