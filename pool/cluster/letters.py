"""What a replica tells a front door about one request: its events, and then how it ended."""

import asyncio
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
    """A request's last letter."""

    cause: Cause = "done"
    message: str = ""
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "End":
        if isinstance(error, RequestError):
            return cls("refused", str(error), error.param, error.code)
        causes = (cause for cause, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(next(causes), str(error))

    def error(self) -> Exception:
        if self.cause == "refused":
            return RequestError(self.message, self.param, self.code)
        return _ERRORS[self.cause](self.message)


Letter = list[Event] | End


LOST = End("unavailable", "The replica was lost.")
UNHEARD = End("overloaded", "No replica took the request in time.")


class Tray:
    """One request's unread letters. A reader that is behind gets all its events at once."""

    def __init__(self) -> None:
        self.sender: object = None
        self._events: list[Event] = []
        self._end: End | None = None
        self._has_mail = asyncio.Event()

    def put(self, letter: Letter) -> None:
        if self._end or not letter:
            return
        if isinstance(letter, End):
            self._end = letter
        elif isinstance(failed := letter[-1], Failed):
            self._events += letter[:-1]
            self._end = End.of(failed.error())
        else:
            self._events += letter
        self._has_mail.set()

    def end_if_unheard(self) -> None:
        if not self.sender:
            self.put(UNHEARD)

    async def take(self) -> Letter:
        await self._has_mail.wait()
        events, self._events = self._events, []
        if not self._end:
            self._has_mail.clear()
        return events or self._end or []
