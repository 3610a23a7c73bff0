"""The lock that lets models share one device, a step at a time."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class DeviceLock:
    """A reentrant lock that goes in order of arrival, so a busy model cannot starve another."""

    def __init__(self) -> None:
        self._line: deque[int] = deque()
        self._moved = threading.Condition()
        self._depth = 0
        self._was_awaited = False
        self._turns: memoryview | None = None
        self.holder_progress: Callable[[], int] | None = None

    @property
    def is_shared(self) -> bool:
        """For the holder: whether it had to wait, or another thread is waiting now."""
        return self._was_awaited or len(self._line) > 1

    @contextmanager
    def held_for_ranks(self, progress: Callable[[], int]) -> Iterator[None]:
        """For a load in other processes. The engines that wait take a standstill for a hang."""
        with self:
            self.holder_progress = progress
            try:
                yield
            finally:
                self.holder_progress = None

    @contextmanager
    def counting_turns(self, counter: memoryview) -> Iterator[None]:
        """Adds one to the counter's only item whenever the lock is let go."""
        self._turns = counter
        try:
            yield
        finally:
            self._turns = None

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._moved:
            if me not in self._line:
                self._line.append(me)
                must_wait = len(self._line) > 1
                self._moved.wait_for(lambda: self._line[0] == me)
                self._was_awaited = must_wait
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._moved:
            self._depth -= 1
            if not self._depth:
                if (turns := self._turns) is not None:
                    turns[0] += 1
                self._line.popleft()
                self._moved.notify_all()


# By the kind of device.
DEVICE_LOCKS: defaultdict[str, DeviceLock] = defaultdict(DeviceLock)
