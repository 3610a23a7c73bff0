"""Carries an engine's events to the event loop, a few steps' at a time if steps are very short."""

import asyncio
from collections import deque
from collections.abc import Callable

# Waking the loop and a client takes a core from the kernels, and nobody reads faster than this.
_PAUSE_SECONDS = 0.02


class EventThrottle:
    """After a delivery, later ones wait for a pause to end. An urgent one ends it."""

    def __init__(self, pause_seconds: float = _PAUSE_SECONDS) -> None:
        self._loop = asyncio.get_running_loop()
        self._pause_seconds = pause_seconds
        self._waiting: deque[Callable[[], None]] = deque()
        self._pause: asyncio.TimerHandle | None = None

    def post(self, deliver: Callable[[], None], is_urgent: bool) -> None:
        """From the engine's thread."""
        self._waiting.append(deliver)
        if is_urgent or not self._pause:
            self._loop.call_soon_threadsafe(self._deliver_all)

    def _deliver_all(self) -> None:
        # The pause ends before the queue is read, so a `post` that still saw it is not missed.
        pause, self._pause = self._pause, None
        if pause:
            pause.cancel()
        if self._waiting:
            self._pause = self._loop.call_later(self._pause_seconds, self._deliver_all)
        while self._waiting:
            self._waiting.popleft()()
