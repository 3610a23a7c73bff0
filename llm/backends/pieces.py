"""Holds a device for long work, but a piece at a time, so that running streams keep moving."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Self

from llm.device_lock import DeviceLock

# A piece lasts as long as it had to wait for the device, within these limits.
SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 1.0


class Pieces:
    """A context manager. Others that want the device get it for as long as each piece took."""

    def __init__(self, lock: DeviceLock, is_wanted: Callable[[], bool]) -> None:
        self._lock = lock
        self._is_wanted = is_wanted

    def __enter__(self) -> Self:
        asked = time.perf_counter()
        self._lock.__enter__()
        self._began = time.perf_counter()
        self._waited = self._began - asked
        self._deadline = self._began + min(max(self._waited, SHORTEST_SECONDS), _LONGEST_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        is_shared, held = self._lock.is_shared, time.perf_counter() - self._began
        self._lock.__exit__()
        # Asking again at once would leave a stream one step, however short. The wait before this
        # piece was the others' time too.
        if is_shared and held > self._waited:
            time.sleep(min(held - self._waited, _LONGEST_SECONDS))

    def go_on(self) -> None:
        """Starts the next piece if this one is over. Raises once nobody wants the result."""
        if not self._is_wanted():
            raise CancelledError
        if time.perf_counter() >= self._deadline:
            self.__exit__()
            self.__enter__()
