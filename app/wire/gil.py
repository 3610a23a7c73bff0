"""Keeps long calls on a worker thread from stalling the event loop and the engine."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from msgspec import Struct

from llm.frontend.abandonment import can_be_abandoned, stop_if_abandoned

Value = TypeVar("Value")

_LONG_SECONDS = 0.01
_building = threading.Lock()
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


@contextmanager
def long_call() -> Iterator[None]:
    """Wraps a call that holds the GIL throughout.

    The event loop needs the GIL many times for one reply, and would wait for another such call each
    time. So after a long one, a worker leaves the GIL to the others for as long again.
    """
    stop_if_abandoned()
    started = time.thread_time()
    try:
        yield
    finally:
        held = time.thread_time() - started
        if held > _LONG_SECONDS and can_be_abandoned():
            time.sleep(held)


def build_uncollected(decode: Callable[[], Value]) -> Value:
    """Decodes a large value out of the garbage collector's sight, one value at a time.

    A collection holds the GIL for up to half a second for each million containers that live. JSON
    has no cycles, so counting references frees it all.
    """
    with _building:
        gc.disable()
        try:
            value = decode()
            _hide_containers(value)
            return value
        finally:
            gc.enable()


def _hide_containers(value: object) -> None:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), (list, dict, Struct)) and gc.is_tracked(each):
            _untrack(each)
            pending += gc.get_referents(each)
