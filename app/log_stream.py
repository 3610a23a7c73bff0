"""A server's standard error, which never makes a writer wait for its reader."""

import atexit
import io
import logging
import os
import select
import stat
import sys
import threading
from collections import deque

log = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 1 << 20
# An exit gives up on a reader that takes nothing for this long.
_STALLED_SECONDS = 2


class LogStream(io.TextIOBase):
    """Writes to a file at once, and to a pipe, socket or terminal from a thread.

    Once the backlog is full, lines are dropped until it has drained. So are lines that the system
    refuses. A warning then says how many, in the place where they are missing.
    """

    encoding = "utf-8"

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._reported_lines = 0
        self._descriptor = descriptor
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._is_dropping = False
        self._changed = threading.Condition()
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if not self._is_file:
            threading.Thread(target=self._send_backlog, name="log", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        data = text.encode(self.encoding, "backslashreplace")
        if self._is_file:
            if self._send(data):
                self._report_drops()
            return len(text)
        with self._changed:
            self._is_dropping |= self._backlog_bytes >= MAX_BACKLOG_BYTES
            if self._is_dropping:
                self.dropped_lines += data.count(b"\n")
            else:
                self._backlog.append(data)
                self._backlog_bytes += len(data)
                self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        """Waits until the backlog is out, for as long as the reader keeps taking it."""
        with self._changed:
            while self._backlog and self._changed.wait(_STALLED_SECONDS):
                pass

    def _send_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = self._backlog[0]
            is_sent = self._send(data)
            with self._changed:
                self._backlog_bytes -= len(data)
                is_last = len(self._backlog) == 1
                self._is_dropping &= not is_last
            # Logging takes its own lock before ours. And `drain` must wait for this line too.
            if is_sent and is_last:
                self._report_drops()
            with self._changed:
                self._backlog.popleft()
                self._changed.notify_all()

    def _send(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Some parents hand over a non-blocking pipe.
                select.select([], [self._descriptor], [])
            except OSError:  # The reader has gone, or the disk is full.
                with self._changed:
                    self.dropped_lines += data.count(b"\n")
                return False
        return True

    def _report_drops(self) -> None:
        if count := self.dropped_lines - self._reported_lines:
            self._reported_lines += count
            log.warning("Dropped %d log lines that could not be written", count)


def take_over_stderr() -> None:
    """Libraries write their warnings to `sys.stderr`, so the log's handler alone would not do."""
    sys.stderr = LogStream(sys.stderr.fileno())
    atexit.register(drain_log)


def drain_log() -> None:
    if isinstance(sys.stderr, LogStream):
        sys.stderr.drain()


def dropped_log_lines() -> int:
    return sys.stderr.dropped_lines if isinstance(sys.stderr, LogStream) else 0
