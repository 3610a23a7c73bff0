"""The one stream of events that every wire format renders.

A stream is `Started`, then a `Text` for each token, then `Finished` or `Failed`.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class Started(Struct, frozen=True, tag=True):
    """The request holds a slot."""


class Text(Struct, frozen=True, tag=True):
    """What one token added. Empty inside a character or a possible stop string."""

    text: str


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Finished(Struct, frozen=True, tag=True):
    reason: FinishReason
    usage: Usage


class Failed(Struct, frozen=True, tag=True):
    message: str


Event = Started | Text | Finished | Failed
Observer = Callable[[list[Event]], None]


def ends_stream(events: list[Event]) -> bool:
    return isinstance(events[-1], Finished | Failed)
