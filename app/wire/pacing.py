"""Keeps long work on a thread from stalling the server."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from llm.frontend.abandonment import can_be_abandoned, stop_if_abandoned

# A call into C takes a few milliseconds for this much JSON.
PIECE_BYTES = 256 << 10
_ALONE_BYTES = 2 * PIECE_BYTES
_LONG_SECONDS = 0.01
_one_at_a_time = threading.Lock()


@contextmanager
def long_call(nbytes: int = 0) -> Iterator[None]:
    """Wraps a call that holds the GIL throughout, and may build values from `nbytes` of JSON.

    The event loop needs the GIL many times for one reply, and would wait for another such call each
    time. So after a long one the other threads get as long again. On the loop it does nothing.
    """
    if not can_be_abandoned():
        yield
        return
    with _alone() if nbytes > _ALONE_BYTES else nullcontext():
        stop_if_abandoned()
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
