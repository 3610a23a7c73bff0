"""The one stream of events that every wire format renders.

A stream opens with `Started`. Then each choice has an `Echo` if one was asked for, a `Token` for
each token, and `Finished`. An embedding or a score is a choice without tokens. `Failed` ends the
whole stream.

If a request is not streamed, `Started` may come again: it is being tried anew on another replica,
and the events before are void.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from msgspec import Struct

from llm.errors import GenerationError, RequestError, UnavailableError

FinishReason = Literal["stop", "length", "tool_calls"]


class Text(Struct, frozen=True, tag=True):
    text: str


class Reasoning(Struct, frozen=True, tag=True):
    text: str


class CallStart(Struct, frozen=True, tag=True):
    index: int
    name: str


class CallArguments(Struct, frozen=True, tag=True):
    index: int
    text: str


Piece = Text | Reasoning | CallStart | CallArguments


# A step makes hundreds of these two. They form no cycles, so the collector need not count them.
class Candidate(Struct, frozen=True, gc=False):
    token: int
    data: bytes
    logprob: float
    rank: int


class Logprobs(Struct, frozen=True, gc=False):
    """One position's logprobs, under the model's distribution before penalties and masks."""

    chosen: Candidate
    # The likeliest tokens, by rank. Three columns cost far less than an object for each token.
    top_tokens: tuple[int, ...] = ()
    top_data: tuple[bytes, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    is_end: bool = False

    @property
    def likeliest(self) -> tuple[Candidate, ...]:
        return tuple(map(Candidate, self.top_tokens, self.top_data, self.top_logprobs, count(1)))


class Started(Struct, frozen=True, tag=True):
    """Says that the request has leased its first slots."""

    prompt_tokens: int = 0


class Echo(Struct, frozen=True, tag=True):
    """Sends the prompt back. Nothing predicts its first token, whose logprob is given as 0."""

    choice: int
    text: str
    packed_tokens: bytes  # As 32-bit integers. A Python integer takes ten times the memory.
    logprobs: tuple[Logprobs, ...] = ()

    @property
    def tokens(self) -> memoryview:
        """Returns a view of the ids, which can be counted and sliced without a copy."""
        return memoryview(self.packed_tokens).cast("i")


class Token(Struct, frozen=True, tag=True):
    """Carries the text that one token released.

    It may be none: part of a character, a marker or a possible stop string is held back.
    """

    choice: int
    pieces: list[Piece]
    logprobs: tuple[Logprobs, ...] = ()


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        names = self.__struct_fields__
        return Usage(**{name: getattr(self, name) + getattr(other, name) for name in names})


@dataclass(frozen=True)
class Timing:
    """How long the engine took over a choice. Events that differ only in this are equal."""

    prefill_seconds: float = field(compare=False)  # From its first step to its first token.
    decode_seconds: float = field(compare=False)  # From its first token to its last.


class Finished(Struct, frozen=True, tag=True):
    """Ends a choice. A prompt is counted in the usage of its first choice only."""

    choice: int
    reason: FinishReason
    usage: Usage
    stop: str | None = None  # The stop string that ended it.
    prompt_length: int = 0  # In tokens. Unlike `usage`, every choice has it.
    timing: Timing | None = None  # None if the model did not run.
    pooled: bytes = b""  # An embedding or a score, as little-endian float32.


class Failed(Struct, frozen=True, tag=True):
    message: str
    is_unavailable: bool = False  # The request is not at fault, and may be tried elsewhere.
    code: str | None = None  # It is set only if the request is at fault.
    param: str | None = None

    @classmethod
    def of(cls, error: GenerationError | RequestError) -> "Failed":
        if isinstance(error, RequestError):
            return cls(str(error), code=error.code or "invalid_request", param=error.param)
        return cls(str(error))

    def error(self) -> Exception:
        if self.code:
            return RequestError(self.message, self.param, self.code)
        return (UnavailableError if self.is_unavailable else GenerationError)(self.message)


Event = Started | Echo | Token | Finished | Failed
Observer = Callable[[list[Event]], None]


def ends_choice(events: list[Event]) -> bool:
    return type(events[-1]) in (Finished, Failed)
