"""Holds a device for long work, but a piece at a time, so that running streams keep moving."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Self

from llm.device_lock import DeviceLock

# A piece lasts this many times as long as it had to wait for the device, within these limits.
_WAITS_IN_A_PIECE = 4
SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 1.0


class Pieces:
    """A context manager. Between two pieces, whoever waits for the device takes a step."""

    def __init__(self, lock: DeviceLock, is_wanted: Callable[[], bool]) -> None:
        self._lock = lock
        self._is_wanted = is_wanted

    def __enter__(self) -> Self:
        asked = time.perf_counter()
        self._lock.__enter__()
        now = time.perf_counter()
        seconds = _WAITS_IN_A_PIECE * (now - asked)
        self._deadline = now + min(max(seconds, SHORTEST_SECONDS), _LONGEST_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__()

    def go_on(self) -> None:
        """Starts the next piece if this one is over. Raises once nobody wants the result."""
        if not self._is_wanted():
            raise CancelledError
        if time.perf_counter() >= self._deadline:
            self.__exit__()
            self.__enter__()
