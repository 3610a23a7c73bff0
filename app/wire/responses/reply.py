"""Renders events as a response, or as its typed events."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

from msgspec import Raw

from app.wire.blocks import Block, BlockReply
from app.wire.chat.reply import token_logprobs
from app.wire.reply import Json, ReplyName
from app.wire.responses.calls import Call, call_of
from app.wire.responses.store import item_id
from app.wire.responses.tools import Toolbox
from llm.frontend.events import Logprobs

_ID_PREFIXES = {"text": "msg", "reasoning": "rs"}
_EVENT_STEMS = {"text": "output_text", "reasoning": "reasoning_text"}


class ResponsesReply(BlockReply):
    """`keep` gets the response before any client can have seen its end."""

    repeats = True

    def __init__(
        self, name: ReplyName, echo: Json, toolbox: Toolbox, keep: Callable[[Json], bool] | None
    ) -> None:
        super().__init__(name)
        self._toolbox = toolbox
        self._keep = keep
        self._head = echo | {
            "id": f"resp_{name.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": name.model,
            "store": keep is not None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
        }
        self._sequence = count()
        self._closed = 0
        self._calls: dict[int, Call] = {}
        # Encoded as they come: four of the last events repeat them all.
        self._logprobs: defaultdict[int, list[Raw]] = defaultdict(list)

    def failure(self, error: Json) -> list[Json]:
        """The schema has the cause's fields flat, but the SDKs raise only on `error`."""
        cause = error["error"]
        events = [cause | error | {"type": "error", "sequence_number": next(self._sequence)}]
        if self._usage.prompt_tokens:
            failed = {"code": "server_error", "message": cause["message"]}
            self._head |= {"status": "failed", "error": failed, "store": False}
            events.append(self._event("failed", response=self.whole()))
        return events

    def whole(self) -> Json:
        body = self._head | {"output": list(map(self._item, self._blocks))}
        return body | {"usage": self._counts()} if self._finished else body

    def _begin(self) -> Iterator[Json]:
        self._closed = 0
        self._logprobs.clear()
        self._calls.clear()
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def _open(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            self._calls[block.index] = call_of(block, self._toolbox)
        item = self._item(block)
        if "content" in item:
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event(block, "content_part.added", part=self._part(block))

    def _grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Iterator[Json]:
        if call := self._calls.get(block.index):
            yield from (self._block_event(block, kind, **more) for kind, more in call.grow(text))
            return
        fields: Json = {"delta": text}
        if block.kind == "text":
            fields["logprobs"] = list(map(token_logprobs, logprobs))
            self._logprobs[block.index] += fields["logprobs"]
        yield self._block_event(block, f"{_EVENT_STEMS[block.kind]}.delta", **fields)

    def _close(self, block: Block) -> Iterator[Json]:
        self._closed += not self._is_cut
        if call := self._calls.get(block.index):
            yield from (self._block_event(block, kind, **more) for kind, more in call.close())
        else:
            part = self._part(block)
            texts = {field: part[field] for field in ("text", "logprobs") if field in part}
            yield self._block_event(block, f"{_EVENT_STEMS[block.kind]}.done", **texts)
            yield self._block_event(block, "content_part.done", part=part)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _end(self) -> Iterator[Json]:
        if self._is_cut:
            details = {"reason": "max_output_tokens"}
            self._head |= {"status": "incomplete", "incomplete_details": details}
        else:
            self._head |= {"status": "completed", "completed_at": int(time.time())}
        body = self.whole()
        if self._keep and not self._keep(body):
            body["store"] = self._head["store"] = False
        yield self._event(body["status"], response=body)

    @property
    def _is_cut(self) -> bool:
        return self._finished is not None and self._finished.reason == "length"

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence)} | fields

    def _block_event(self, block: Block, kind: str, **fields: object) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        item = self._id(block)
        return self._event(kind, item_id=item, output_index=block.index, **place, **fields)

    def _id(self, block: Block) -> str:
        call = self._calls.get(block.index)
        prefix = call.id_prefix if call else _ID_PREFIXES[block.kind]
        return item_id(prefix, self._name.request_id, block.index)

    def _item(self, block: Block) -> Json:
        is_over = self._finished or self._head["error"]
        unclosed = "incomplete" if is_over else "in_progress"
        item = {
            "id": self._id(block),
            "status": "completed" if block.index < self._closed else unclosed,
        }
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        call_id = item_id("call", self._name.request_id, block.index)
        return item | {"call_id": call_id} | self._calls[block.index].fields()

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _EVENT_STEMS[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": list(self._logprobs[block.index])}
        return part

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
