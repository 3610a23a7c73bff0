"""Shows how far a download or a load has got: as a bar on a terminal, and else as log lines."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 15


class _Lines(tqdm):  # type: ignore[type-arg]
    """Logs a line now and then, where tqdm would redraw its bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._logged_at = time.monotonic()
        options.update(file=io.StringIO(), disable=False)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if time.monotonic() - self._logged_at >= SECONDS_BETWEEN_LINES:
            self.log_line()

    def log_line(self) -> None:
        self._logged_at = time.monotonic()
        if self.unit == "B":
            amount = f"{self.n / 1e6:.0f} of {(self.total or 0) / 1e6:.0f} MB"
        else:
            amount = f"{self.n} of {self.total}"
        log.info("Progress: %s, %s", self.desc.removesuffix(": "), amount)


def turn_bars_off() -> None:
    """For the hub's client and transformers too, which must not have been imported yet."""
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def bar_replacement() -> type[_Lines] | None:
    """The tqdm class to use where there may be no bar. None on a terminal that takes bars."""
    # tqdm itself reads this variable only when it is imported.
    return None if sys.stderr.isatty() and not os.environ.get("TQDM_DISABLE") else _Lines


def with_progress(items: Sequence[Item], task: str, unit: str, delay: float = 0) -> Iterable[Item]:
    """With a `delay`, a task that is over in that many seconds shows nothing."""
    kind = bar_replacement() or tqdm
    progress = kind(items, desc=task, unit=unit, delay=delay, mininterval=0.5)
    if isinstance(progress, _Lines) and not delay:
        progress.log_line()
    return progress
