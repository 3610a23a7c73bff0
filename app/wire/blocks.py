"""Renders events as a run of blocks that open, grow and close, as Responses and Messages do."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from app.wire.reply import Json, Reply, ReplyName
from llm.frontend.events import (
    CallStart,
    Event,
    Finished,
    Logprobs,
    Piece,
    Reasoning,
    Started,
    Text,
    Token,
    Usage,
)

Kind = Literal["text", "reasoning", "call"]
_KINDS: dict[type[Piece], Kind] = {Text: "text", Reasoning: "reasoning"}


@dataclass
class Block:
    index: int
    kind: Kind
    tool: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class BlockReply(Reply):
    """For one choice. A whole reply is what its stream would have ended with."""

    def __init__(self, name: ReplyName) -> None:
        self._name = name
        self._blocks: list[Block] = []
        self._usage = Usage()
        self._finished: Finished | None = None
        self._unsent_logprobs: list[Logprobs] = []

    def chunks(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            if isinstance(event, Token):
                yield from self._add(event)
            elif isinstance(event, Started):
                self._usage, self._finished = Usage(event.prompt_tokens), None
                self._blocks, self._unsent_logprobs = [], []
                yield from self._begin()
            elif isinstance(event, Finished):
                yield from self._finish(event)

    def _add(self, token: Token) -> Iterator[Json]:
        if token.logprobs:
            self._unsent_logprobs += (each for each in token.logprobs if not each.is_end)
        for piece in token.pieces:
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            if isinstance(piece, CallStart):
                yield from self._next_block("call", piece.name)
            elif piece.text:
                kind = _KINDS.get(type(piece), "call")
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._next_block(kind)
                self._blocks[-1].parts.append(piece.text)
                yield from self._grow(self._blocks[-1], piece.text, logprobs)

    def _next_block(self, kind: Kind, tool: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(Block(len(self._blocks), kind, tool))
        yield from self._open(self._blocks[-1])

    def _finish(self, finished: Finished) -> Iterator[Json]:
        if not self._blocks:  # Clients read the first block without looking.
            yield from self._next_block("text")
        self._finished, self._usage = finished, finished.usage
        yield from self._close(self._blocks[-1])
        yield from self._end()

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self) -> Iterator[Json]: ...
