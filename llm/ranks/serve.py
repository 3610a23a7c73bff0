"""The main program of a rank's process. It calls the functions that the server sends it.

Each connection has a thread of its own, so a slow call on one holds up no other.
"""

import logging
import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

from llm.errors import LoadError, first_line
from llm.hardware import collect_garbage_less_often, keep_heaps_small

_kept: dict[int, Any] = {}
_thread = threading.local()


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keep_as: int | None = None  # The result stays in the rank, under this number.


class Reply(NamedTuple):
    result: Any = None
    error: Exception | None = None


class SharedFile(NamedTuple):
    """A file without a name, which ends with the last process that has it open."""

    descriptor: int

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"

    def map(self) -> mmap.mmap:
        """Takes the place of the descriptor."""
        with os.fdopen(self.descriptor, "r+b") as file:
            return mmap.mmap(file.fileno(), 0)


def own_rank() -> tuple[int, int]:
    """This process's index among the ranks, and their number."""
    return int(sys.argv[1]), int(sys.argv[2])


def kept(number: int) -> Any:
    return _kept[number]


def forget(number: int) -> None:
    _kept.pop(number, None)  # The call that was to make it may have failed.


def receive_file() -> SharedFile:
    return SharedFile(recv_handle(_thread.connection))


def is_awaited() -> bool:
    """Whether the server still waits for this thread's call. It gives one up by hanging up."""
    return not _thread.connection.poll()


def _answer(message: bytes) -> bytes:
    try:
        function, arguments, keep_as = pickle.loads(message)
        result = function(*arguments)
        if keep_as is not None:
            _kept[keep_as], result = result, None
        return pickle.dumps(Reply(result))
    except LoadError as error:
        return pickle.dumps(Reply(error=error))
    except BaseException as error:  # Its own class may not survive pickling.
        plain = RuntimeError(first_line(error))
        plain.add_note(f"In the runner's process:\n{traceback.format_exc()}")
        return pickle.dumps(Reply(error=plain))


def _serve(connection: Connection) -> None:
    _thread.connection = connection
    with connection, suppress(EOFError, OSError):
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))


class _LogSender(NamedTuple):
    """The server writes the records, so that they take its format."""

    connection: Connection

    def put_nowait(self, record: logging.LogRecord) -> None:
        self.connection.send(record)


def main() -> None:
    # A terminal and systemd signal all of a service's processes, but requests may still finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    control, level = Connection(int(sys.argv[3])), int(sys.argv[4])
    logging.root.addHandler(QueueHandler(_LogSender(control)))  # type: ignore[arg-type]
    logging.root.setLevel(max(level, logging.WARNING))
    logging.getLogger("llm").setLevel(level)
    logging.captureWarnings(True)
    keep_heaps_small()
    collect_garbage_less_often()
    sys.setswitchinterval(0.001)  # A step needs the GIL back even while another model loads.
    with suppress(EOFError, OSError):
        while True:
            threading.Thread(target=_serve, args=(Connection(recv_handle(control)),)).start()
    os._exit(0)
