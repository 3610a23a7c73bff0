"""The continuous-batching loop: schedule, run, sample, emit."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from llm.backends.base import NO_TOKEN, Backend
from llm.engine.context import ExecutionContext
from llm.engine.rows import Chunk, Rows
from llm.engine.scheduler import Scheduler
from llm.engine.stats import EngineStats
from llm.errors import UnavailableError
from llm.events import Event, Failed, Observer, ends_stream
from llm.graphs.dispatcher import GraphDispatcher
from llm.job import Job

log = logging.getLogger(__name__)

Deliveries = list[tuple[Observer, list[Event]]]
# Runs a function on the observers' thread.
Post = Callable[[Callable[[], None]], object]

_STOPPED = "The engine has stopped."


class _Begin(NamedTuple):
    context: ExecutionContext
    job: Job
    observer: Observer


class _End(NamedTuple):
    row: int


class Engine:
    """Other threads only queue commands, so a row's requests reach it strictly in turn."""

    def __init__(
        self, rows: Rows, scheduler: Scheduler, dispatcher: GraphDispatcher, backend: Backend[Any]
    ) -> None:
        self._rows = rows
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._backend = backend
        self._commands: SimpleQueue[_Begin | _End | None] = SimpleQueue()
        self._active: dict[int, tuple[ExecutionContext, Observer]] = {}
        self._outbox: Deliveries = []
        self._thread: threading.Thread | None = None
        self._alive = False
        self._alive_lock = threading.Lock()
        self._prompt_tokens = 0
        self._generation_tokens = 0

    def start(self, post: Post) -> None:
        self._alive = True
        self._thread = threading.Thread(target=self._run, args=(post,), name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Fails the open requests, and waits for the thread to end."""
        self._refuse_new_work()
        self._rows.abandoned[:] = True
        self._commands.put(None)
        if self._thread:
            self._thread.join()

    def submit(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        with self._alive_lock:
            if not self._alive:
                raise UnavailableError(_STOPPED)
            self._commands.put(_Begin(context, job, observer))

    def withdraw(self, context: ExecutionContext) -> None:
        """Ends the context's request, if it has not ended by itself."""
        self._rows.abandoned[context.row] = True
        self._commands.put(_End(context.row))

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            alive=self._alive,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks=scheduler.blocks.size,
            blocks_used=scheduler.blocks.used,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
            graph_bytes=self._dispatcher.graph_bytes,
            steps={phase: dict(paths) for phase, paths in self._dispatcher.steps.items()},
        )

    def _run(self, post: Post) -> None:
        try:
            while self._alive:
                if self._active and self._commands.empty():
                    self._step()
                    self._flush(post)
                elif isinstance(command := self._commands.get(), _Begin):
                    self._begin(*command)
                elif isinstance(command, _End):
                    self._end(command.row)
        except Exception:
            log.exception("The engine died")
        self._refuse_new_work()
        self._fail_open_requests()
        self._flush(post)

    def _refuse_new_work(self) -> None:
        with self._alive_lock:
            self._alive = False

    def _fail_open_requests(self) -> None:
        observers = [observer for _, observer in self._active.values()]
        while not self._commands.empty():
            if isinstance(command := self._commands.get(), _Begin):
                observers.append(command.observer)
        self._outbox += [(observer, [Failed(_STOPPED)]) for observer in observers]

    def _flush(self, post: Post) -> None:
        if self._outbox:
            post(partial(_deliver, self._outbox))
            self._outbox = []

    def _begin(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        self._active[context.row] = (context, observer)
        context.begin(job)
        self._scheduler.add(context.sequence)

    def _end(self, row: int) -> None:
        if row in self._active:
            context, _ = self._active.pop(row)
            self._scheduler.remove(context.sequence)
            context.clear()

    def _step(self) -> None:
        chunks = self._scheduler.schedule()
        try:
            tokens = self._compute(chunks)
        except Exception:
            log.exception("A step failed")
            for chunk in chunks:
                self._emit(chunk.row, [Failed("The model failed while computing this request.")])
            return
        for chunk in chunks:
            # The back end may have cut the step short, so this chunk's blocks cannot be trusted.
            if self._rows.abandoned[chunk.row]:
                continue
            context, _ = self._active[chunk.row]
            self._scheduler.advance(context.sequence, chunk.length)
            if chunk.samples:
                self._emit(chunk.row, self._accept(context, tokens[chunk.row]))

    def _compute(self, chunks: list[Chunk]) -> dict[int, int]:
        started = time.perf_counter()
        logits = self._dispatcher.run(chunks)
        if not self._rows.abandoned[chunks[0].row]:
            self._scheduler.pacer.observe(chunks, time.perf_counter() - started)
        rows = [chunk.row for chunk in chunks if chunk.samples]
        return dict(zip(rows, self._backend.sample(logits, rows), strict=True)) if rows else {}

    def _accept(self, context: ExecutionContext, token: int) -> list[Event]:
        if token == NO_TOKEN:
            log.error("The model produced logits that are not finite")
            return [Failed("The model produced logits that are not finite.")]
        if not context.sequence.generated:
            self._prompt_tokens += context.sequence.prompt_length
        self._generation_tokens += 1
        try:
            return context.accept(token)
        except Exception:
            log.exception("An execution context failed")
            return [Failed("The server failed while decoding this request's reply.")]

    def _emit(self, row: int, events: list[Event]) -> None:
        _, observer = self._active[row]
        self._outbox.append((observer, events))
        if ends_stream(events):
            self._end(row)


def _deliver(deliveries: Deliveries) -> None:
    for observer, events in deliveries:
        observer(events)
