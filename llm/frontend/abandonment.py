"""Lets work on a thread stop early once nobody waits for it, and give way while it goes on."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")

# A thread that keeps dropping the GIL for an instant takes it back before a waiter has woken, and
# is never asked to switch. So long work sleeps now and then.
_WORK_SECONDS, _SLEEP_SECONDS = 0.005, 0.001


@dataclass
class _Work:
    abandoned: threading.Event
    awake_since: float


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


class Abandoned(BaseException):
    """It is no `Exception`, so that nothing takes it for a fault of a template or a grammar."""


def run_until(abandoned: threading.Event, work: Callable[[], Result]) -> Result:
    """Calls `work`, which ends at its next `stop_if_abandoned` once the event is set."""
    outer = _work.set(_Work(abandoned, time.monotonic()))
    try:
        return work()
    finally:
        _work.reset(outer)


def can_be_abandoned() -> bool:
    """Whether the caller runs under `run_until`, and so not on the event loop."""
    return _work.get() is not None


def stop_if_abandoned() -> None:
    """Long work calls this often. It also lets the other threads have the GIL."""
    if not (work := _work.get()):
        return
    if work.abandoned.is_set():
        raise Abandoned
    if time.monotonic() - work.awake_since > _WORK_SECONDS:
        time.sleep(_SLEEP_SECONDS)
        work.awake_since = time.monotonic()
