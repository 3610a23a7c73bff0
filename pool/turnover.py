"""Measures how long slots stay leased, to foresee a wait."""

import time

# The average follows about this many of the latest leases.
_LEASES_REMEMBERED = 16


class Turnover:
    """It forgets all whenever no slot is busy, since the next load may be another kind."""

    def __init__(self) -> None:
        self._leased_at: dict[int, float] = {}
        self._ended = 0
        self._mean_seconds = 0.0

    def note_lease(self, row: int) -> None:
        self._leased_at[row] = time.monotonic()

    def note_release(self, row: int) -> None:
        seconds = time.monotonic() - self._leased_at.pop(row)
        self._ended = min(self._ended + 1, _LEASES_REMEMBERED)
        self._mean_seconds += (seconds - self._mean_seconds) / self._ended

    def forget_if_idle(self) -> None:
        if not self._leased_at:
            self._ended, self._mean_seconds = 0, 0

    @property
    def lease_seconds(self) -> float:
        """How long a lease lasts: as long as the latest did, or as the open ones have so far."""
        since = self._leased_at.values()
        age = time.monotonic() - sum(since) / len(since) if since else 0
        return max(self._mean_seconds, age)
