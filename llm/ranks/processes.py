"""Starts the ranks' processes, calls functions in them, and ends them all when one ends."""

import fcntl
import itertools
import logging
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from llm.errors import RankLostError
from llm.ranks import serve
from llm.ranks.serve import Call, Reply

log = logging.getLogger(__name__)

Result = TypeVar("Result")

PROGRAM = "from llm.ranks.serve import main; main()"
# When a step has failed on one rank, the others have this long to fail in the same way.
_STRAGGLER_SECONDS = 5
_POLL_SECONDS = 0.05


class Place(NamedTuple):
    """Where one rank runs."""

    environment: dict[str, str]
    cpus: frozenset[int] = frozenset()  # It is pinned to these, if there are any.


class Handle:
    """Stands for an object that each rank keeps, and becomes that object when it is sent there."""

    _numbers = itertools.count(1)

    def __init__(self, dropped: Callable[[int], None]) -> None:
        self.number = next(self._numbers)
        self.drop = weakref.finalize(self, dropped, self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return serve.kept, (self.number,)


class _Process:
    def __init__(self, place: Place, rank: int, count: int) -> None:
        # The other ranks would only repeat what the first one says.
        level = logging.ERROR if rank else logging.getLogger("llm").getEffectiveLevel()
        environment = os.environ | place.environment | ({"TQDM_DISABLE": "1"} if rank else {})
        self.control, theirs = Pipe()
        self._control_lock = threading.Lock()
        watched, self._lifeline = Pipe(duplex=False)
        numbers = (rank, count, theirs.fileno(), level)
        with theirs, watched:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, *map(str, numbers)],
                stdin=watched.fileno(),
                pass_fds=[theirs.fileno()],
                env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            # Linux kills it when the lifeline closes. That holds however this process ends, and
            # even if the rank has hung in a driver with the GIL held.
            fcntl.fcntl(watched, fcntl.F_SETOWN, self.popen.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        if place.cpus:  # It has no other thread before its first connection.
            os.sched_setaffinity(self.popen.pid, place.cpus)

    def connect(self) -> Connection:
        ours, theirs = Pipe()
        with theirs, self._control_lock:
            send_handle(self.control, theirs.fileno(), self.popen.pid)
        return ours

    def relay_logs(self) -> None:
        """Returns when the process has ended."""
        # A child of the rank, such as a compiler, may keep the connection open for longer.
        with suppress(EOFError, OSError):
            while self.popen.poll() is None:
                if self.control.poll(1):
                    record = self.control.recv()
                    logging.getLogger(record.name).handle(record)

    def describe_end(self) -> str:
        if (status := self.popen.wait()) >= 0:
            return f"exited with status {status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


class RankProcesses:
    """A call runs on every rank, and returns their results in the order of the ranks.

    The functions, their arguments and their results are pickled.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self.size = len(places)
        self.failure: str | None = None  # Why they have ended.
        self._failure_lock = threading.Lock()
        self._has_ended = threading.Event()
        self._dropped: SimpleQueue[int | threading.Event | None] = SimpleQueue()
        self._processes = [_Process(place, rank, self.size) for rank, place in enumerate(places)]
        self.pids = [each.popen.pid for each in self._processes]
        for rank in range(self.size):
            threading.Thread(target=self._watch, args=(rank,), name="rank", daemon=True).start()
        self._step_lock = threading.Lock()
        with self._noticing_loss():
            self._step_connections = [each.connect() for each in self._processes]
            self._drop_connections = [each.connect() for each in self._processes]
        threading.Thread(target=self._forget_dropped, name="handles", daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """For what the ranks do each on its own, such as loading. Steps go on meanwhile."""
        with self._connected(self._processes) as connections:
            return _exchange(connections, Call(function, arguments))

    def call_first(
        self, function: Callable[..., Result], *arguments: Any, is_wanted: Callable[[], bool]
    ) -> Result:
        """On rank 0 alone. Raises `CancelledError` once `is_wanted` returns False."""
        with self._connected(self._processes[:1]) as connections:
            _send(connections, Call(function, arguments))
            while not wait(connections, _POLL_SECONDS):
                if not is_wanted():
                    raise CancelledError
            result: Result = _results([connections[0].recv()])[0]
            return result

    def call_together(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """For calls in which the ranks wait for each other. All take them in the same order."""
        with self._step_lock, self._noticing_loss():
            _send(self._step_connections, Call(function, arguments))
            replies: dict[Connection, Reply] = {}
            errors: list[Exception] = []
            while waiting := [each for each in self._step_connections if each not in replies]:
                if not (ready := wait(waiting, _STRAGGLER_SECONDS if errors else None)):
                    break
                replies |= {each: each.recv() for each in waiting if each in ready}
                errors = [each.error for each in replies.values() if each.error]
            if 0 < len(errors) < self.size:  # They can no longer pair their reductions.
                log.error("A step failed on only some of the ranks", exc_info=errors[0])
                self._end(f"a rank has failed: {errors[0]}")
                raise RankLostError(self.failure)
            return _results([replies[each] for each in self._step_connections])

    def create(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        """As `call`, but each rank keeps its result for as long as the handle lives."""
        handle = Handle(self._dropped.put)
        with self._connected(self._processes) as connections:
            _exchange(connections, Call(function, arguments, keep_as=handle.number))
        return handle

    def share(self, nbytes: int) -> tuple[mmap.mmap, Handle]:
        """Returns zeroed memory, and a handle to the same memory in the ranks."""
        with self.sharing_file(nbytes) as (descriptor, file):
            return mmap.mmap(descriptor, 0), self.create(serve.SharedFile.map, file)

    @contextmanager
    def sharing_file(self, nbytes: int = 0) -> Iterator[tuple[int, Handle]]:
        """Yields a descriptor of a new file in memory, and a handle to a `SharedFile` for it."""
        handle = Handle(self._dropped.put)
        with os.fdopen(os.memfd_create("hotslot"), "r+b") as file:
            file.truncate(nbytes)
            with self._connected(self._processes) as connections:
                _send(connections, Call(serve.receive_file, (), keep_as=handle.number))
                for connection, pid in zip(connections, self.pids, strict=True):
                    send_handle(connection, file.fileno(), pid)
                _results([each.recv() for each in connections])
            yield file.fileno(), handle

    def wait_for_drops(self) -> None:
        """Until the ranks have forgotten the objects of all handles that are gone."""
        self._dropped.put(done := threading.Event())
        while not (done.wait(_POLL_SECONDS) or self.failure):
            pass

    def stop_soon(self) -> None:
        """Waits for nothing and takes no lock, so a finalizer may call it on any thread."""
        self._dropped.put(None)

    def stop(self) -> None:
        """Returns when all have ended, and so have freed their devices."""
        self._end("the runner has been stopped")

    def _end(self, reason: str) -> None:
        with self._failure_lock:
            self.failure = self.failure or reason
        for process in self._processes:
            process.popen.kill()
        for process in self._processes:
            process.popen.wait()
        self._dropped.put(None)
        self._has_ended.set()

    def _watch(self, rank: int) -> None:
        (process := self._processes[rank]).relay_logs()
        who = f"rank {rank} of {self.size}" if self.size > 1 else "the runner"
        self._end(f"the process of {who} {process.describe_end()}")

    def _forget_dropped(self) -> None:
        """On a thread of its own, since a handle can go at any moment, even inside a call."""
        while (item := self._dropped.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
            else:
                with suppress(EOFError, OSError):
                    _exchange(self._drop_connections, Call(serve.forget, (item,)))
        self.stop()

    @contextmanager
    def _connected(self, processes: list[_Process]) -> Iterator[list[Connection]]:
        with self._noticing_loss(), ExitStack() as stack:
            yield [stack.enter_context(each.connect()) for each in processes]

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._has_ended.wait()
            raise RankLostError(self.failure) from None


def _send(connections: list[Connection], call: Call) -> None:
    message = pickle.dumps(tuple(call), pickle.HIGHEST_PROTOCOL)
    for connection in connections:
        connection.send_bytes(message)


def _exchange(connections: list[Connection], call: Call) -> list[Any]:
    _send(connections, call)
    return _results([each.recv() for each in connections])


def _results(replies: list[Reply]) -> list[Any]:
    for reply in replies:
        if reply.error:
            raise reply.error
    return [reply.result for reply in replies]
