"""Measures how fast slots come free, to foresee a wait."""

import time
from collections import deque

# The rate is taken over this many releases for each slot.
_RELEASES_A_SLOT = 4


class ReleaseRate:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forgets an earlier load, which may have been of another kind."""
        self._times = deque([time.monotonic()])  # Of the start, and of each release since.

    def note_release(self, slots: int) -> None:
        self._times.append(time.monotonic())
        while len(self._times) > _RELEASES_A_SLOT * slots:
            self._times.popleft()

    @property
    def seconds_since_release(self) -> float:
        return time.monotonic() - self._times[-1]

    def seconds_for(self, releases: int, busy: int) -> float:
        """It errs low, by counting the `busy` slots as if they all came free now."""
        return releases * (time.monotonic() - self._times[0]) / (len(self._times) - 1 + busy)
