"""Keeps long work on a thread from stalling the server, and from outliving its client."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

# A call into C takes a few milliseconds for this much JSON.
PIECE_BYTES = 256 << 10
_ALONE_BYTES = 2 * PIECE_BYTES
_LONG_SECONDS = 0.01
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
_one_at_a_time = threading.Lock()


def paced(work: Callable[[], Result], abandoned: threading.Event) -> Result:
    """Runs work on the calling thread, until its first `checkpoint` after `abandoned` is set."""
    token = _abandoned.set(abandoned)
    try:
        return work()
    finally:
        _abandoned.reset(token)


def checkpoint() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


@contextmanager
def long_call(nbytes: int = 0) -> Iterator[None]:
    """Wraps a call that holds the GIL throughout, and may build values from `nbytes` of JSON.

    The event loop needs the GIL many times for one reply, and would wait for another such call each
    time. So after a long one the other threads get as long again. It does nothing outside `paced`.
    """
    if not _abandoned.get():
        yield
        return
    with _alone() if nbytes > _ALONE_BYTES else nullcontext():
        checkpoint()
        started = time.thread_time()
        try:
            yield
        finally:
            if (held := time.thread_time() - started) > _LONG_SECONDS:
                time.sleep(held)


@contextmanager
def _alone() -> Iterator[None]:
    with _one_at_a_time:
        gc.disable()  # Collections would walk the new containers again and again, within the call.
        try:
            yield
        finally:
            gc.enable()
