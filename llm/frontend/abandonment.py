"""Lets work on a thread stop early, once nobody waits for its result."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(BaseException):
    """It is no `Exception`, so that nothing takes it for a fault of a template or a grammar."""


def run_until(abandoned: threading.Event, work: Callable[[], Result]) -> Result:
    """Calls `work`, which ends at its next `stop_if_abandoned` once the event is set."""
    outer = _abandoned.set(abandoned)
    try:
        return work()
    finally:
        _abandoned.reset(outer)


def can_be_abandoned() -> bool:
    """Whether the caller runs under `run_until`, and so not on the event loop."""
    return _abandoned.get() is not None


def stop_if_abandoned() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise Abandoned
