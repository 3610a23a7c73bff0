"""A thread for work on a disk that may hang."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class DiskWorker:
    """Runs tasks in order. Unlike a ThreadPoolExecutor, it never keeps the process from exiting."""

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._busy_since: float | None = None

    @property
    def backlog(self) -> int:
        return self._tasks.qsize()

    @property
    def busy_seconds(self) -> float:
        """How long the present task has taken so far."""
        since = self._busy_since
        return time.monotonic() - since if since else 0

    def start(self) -> None:
        self._thread.start()

    def submit(self, task: Callable[[], Result]) -> Future[Result | None]:
        """A task that raises is logged, and its result is None."""
        future: Future[Result | None] = Future()
        self._tasks.put((future, task))
        return future

    def stop(self, seconds: float) -> None:
        """Ends the thread after the tasks that it has, and waits this long for that."""
        self._tasks.put(None)
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        for future, task in iter(self._tasks.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            self._busy_since, result = time.monotonic(), None
            try:
                result = task()
            except Exception:
                log.exception("The prompt cache failed")
            self._busy_since = None
            future.set_result(result)
