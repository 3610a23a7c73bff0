"""A slot: an execution context, a holder for its observer, and a timestamp."""

import logging
from functools import partial
from typing import Generic, TypeVar

from llm.frontend.events import Event, Failed, Observer

log = logging.getLogger(__name__)

Context = TypeVar("Context")


def null_observer(events: list[Event]) -> None:
    """Stands in while nobody listens. Logs kinds only: events hold users' text."""
    log.error("A slot with no observer got %s", [type(event).__name__ for event in events])


class Slot(Generic[Context]):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.timestamp = 0
        self.failed = False
        self._observer: Observer = null_observer

    def observe(self, observer: Observer) -> Observer:
        """Swaps the observer in. Returns its inlet, which goes dead when the slot is cleared."""
        self._observer = observer
        return partial(self.deliver, self.timestamp)

    def deliver(self, timestamp: int, events: list[Event]) -> None:
        # A step that was already running when its client left still delivers.
        if timestamp == self.timestamp:
            self.failed |= isinstance(events[-1], Failed)
            self._observer(events)

    def clear(self) -> None:
        self._observer = null_observer
        self.timestamp += 1
