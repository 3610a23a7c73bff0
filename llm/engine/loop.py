"""The engine's thread: takes commands, steps the batch, and posts its events."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from llm.engine.batch import Batch, Deliveries
from llm.engine.context import ExecutionContext
from llm.engine.stats import EngineStats
from llm.errors import UnavailableError
from llm.events import Failed, Observer
from llm.grammar.guide import Guide
from llm.job import Job

log = logging.getLogger(__name__)

# Runs a function on the observers' thread.
Post = Callable[[Callable[[], None]], object]

_STOPPED = "The engine has stopped."


class _Begin(NamedTuple):
    context: ExecutionContext
    job: Job
    observer: Observer


class _End(NamedTuple):
    row: int


class _Resume(NamedTuple):
    context: ExecutionContext
    guide: Guide


class Engine:
    """Other threads only queue commands, so a row's requests reach it strictly in turn."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._commands: SimpleQueue[_Begin | _End | _Resume | None] = SimpleQueue()
        self._slow_masks = ThreadPoolExecutor(1, "masks")
        self._thread: threading.Thread | None = None
        self._alive = False
        self._alive_lock = threading.Lock()

    def start(self, post: Post) -> None:
        self._alive = True
        self._thread = threading.Thread(target=self._run, args=(post,), name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Fails the open requests, and waits for the thread to end."""
        self._refuse_new_work()
        self.batch.rows.abandoned[:] = True
        self._commands.put(None)
        if self._thread:
            self._thread.join()
        self._slow_masks.shutdown(wait=False, cancel_futures=True)

    def submit(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        with self._alive_lock:
            if not self._alive:
                raise UnavailableError(_STOPPED)
            self._commands.put(_Begin(context, job, observer))

    def withdraw(self, context: ExecutionContext) -> None:
        """Ends the context's request, if it has not ended by itself."""
        self.batch.rows.abandoned[context.row] = True
        self._commands.put(_End(context.row))

    def stats(self) -> EngineStats:
        batch, scheduler = self.batch, self.batch.scheduler
        return EngineStats(
            alive=self._alive,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks=scheduler.blocks.size,
            blocks_used=scheduler.blocks.used,
            prompt_tokens=batch.prompt_tokens,
            generation_tokens=batch.generation_tokens,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
            draft_tokens=batch.draft_tokens,
            accepted_draft_tokens=batch.accepted_draft_tokens,
            graph_bytes=batch.dispatcher.store.nbytes,
            graph_captures=batch.dispatcher.store.captures,
            graph_evictions=batch.dispatcher.store.evictions,
            steps={phase: dict(paths) for phase, paths in batch.dispatcher.steps.items()},
        )

    def _run(self, post: Post) -> None:
        try:
            while self._alive:
                if not (self._commands.empty() and self.batch.step()):
                    self._obey(self._commands.get())
                self._hand_over_slow_masks()
                self._flush(post)
        except BaseException:  # A panic in a Rust library is no Exception.
            log.exception("The engine died")
        self._refuse_new_work()
        self._fail_open_requests()
        self._flush(post)

    def _obey(self, command: _Begin | _End | _Resume | None) -> None:
        match command:
            case _Begin():
                self.batch.begin(*command)
            case _End(row):
                self.batch.end(row)
            case _Resume(context, guide) if context.guide is guide:
                self.batch.attempt(context, context.resume)

    def _hand_over_slow_masks(self) -> None:
        while self.batch.newly_paused:
            context = self.batch.newly_paused.pop()
            if context.guide:
                self._slow_masks.submit(self._compute_mask, _Resume(context, context.guide))

    def _compute_mask(self, resume: _Resume) -> None:
        try:
            resume.guide.compute_mask()
        finally:
            self._commands.put(resume)

    def _refuse_new_work(self) -> None:
        with self._alive_lock:
            self._alive = False

    def _fail_open_requests(self) -> None:
        observers = [member.observer for member in self.batch.members.values()]
        while not self._commands.empty():
            if isinstance(command := self._commands.get(), _Begin):
                observers.append(command.observer)
        self.batch.outbox += [(observer, [Failed(_STOPPED)]) for observer in observers]

    def _flush(self, post: Post) -> None:
        if deliveries := self.batch.outbox:
            self.batch.outbox = []
            post(partial(_deliver, deliveries))


def _deliver(deliveries: Deliveries) -> None:
    for observer, events in deliveries:
        observer(events)
