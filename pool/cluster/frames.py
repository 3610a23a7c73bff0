"""The frames that a replica sends about one request: its events, and then how it ended."""

import asyncio
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from llm.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from llm.frontend.events import Event, Failed

Cause = Literal["done", "refused", "overloaded", "unavailable", "failed"]
_ERRORS: dict[Cause, type[Exception]] = {
    "refused": RequestError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
    "failed": GenerationError,
}


class End(Struct, frozen=True):
    """A request's last frame."""

    cause: Cause = "done"
    message: str = ""
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "End":
        if isinstance(error, RequestError):
            return cls(cause="refused", message=str(error), param=error.param, code=error.code)
        causes = (cause for cause, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(next(causes), str(error))

    def error(self) -> Exception:
        if self.cause == "refused":
            return RequestError(self.message, self.param, self.code)
        return _ERRORS[self.cause](self.message)


Frame = list[Event] | End


LOST = End("unavailable", "The replica was lost.")
NOT_ACCEPTED = End("overloaded", "No replica took the request in time.")
# A replica spends a credit on this many of a request's events, and gets it back when they are read.
EVENTS_A_CREDIT = 1024


class RequestQueue:
    """One request's unread frames. A reader that is behind gets all its events at once."""

    def __init__(self) -> None:
        self.connection: object = None  # Set by the first frame from a replica.
        self.return_credit: Callable[[], None] = lambda: None  # Likewise.
        self._events: list[Event] = []
        self._uncredited = 0
        self._end: End | None = None
        self._has_frames = asyncio.Event()

    def put(self, frame: Frame) -> None:
        if self._end or not frame:
            return
        if isinstance(frame, End):
            self._end = frame
        elif isinstance(failed := frame[-1], Failed):
            self._events += frame[:-1]
            self._end = End.of(failed.error())
        else:
            self._events += frame
        self._has_frames.set()

    def end_unless_accepted(self) -> None:
        if not self.connection:
            self.put(NOT_ACCEPTED)

    async def take(self) -> Frame:
        await self._has_frames.wait()
        events, self._events = self._events, []
        credits, self._uncredited = divmod(self._uncredited + len(events), EVENTS_A_CREDIT)
        for _ in range(credits):
            self.return_credit()
        if not self._end:
            self._has_frames.clear()
        return events or self._end or []
