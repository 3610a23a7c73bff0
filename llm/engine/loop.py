"""The engine's thread: takes commands, runs steps, and posts its events."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec.structs import replace

from llm.engine.context import ExecutionContext
from llm.engine.core import Deliveries, EngineCore
from llm.engine.image_encoder import EncodedImage, ImageEncoder
from llm.engine.pacer import MAX_STEP_SECONDS
from llm.engine.stats import EngineStats
from llm.errors import RankLostError, UnavailableError
from llm.frontend.events import Failed, Observer
from llm.frontend.grammar.guide import Guide
from llm.frontend.job import Job

log = logging.getLogger(__name__)

# Runs a function on the observers' thread. Unless it is urgent, that may take a moment.
Post = Callable[[Callable[[], None], bool], object]

# Stopping waits this long for a step to end, and then goes on without it.
_STOP_SECONDS = 3
# While requests wait for the prompt cache, the engine checks this often whether its disk has hung.
_DISK_POLL_SECONDS = 1


class _Begin(NamedTuple):
    context: ExecutionContext
    job: Job
    observer: Observer


class _End(NamedTuple):
    slot: int


class _Resume(NamedTuple):
    context: ExecutionContext
    guide: Guide


class _Collect:
    """The prompt cache's workers may have results."""


_Command = _Begin | _End | _Resume | _Collect | EncodedImage | RankLostError | None


class Engine:
    """Other threads only queue commands, so a slot's requests reach it strictly in order."""

    def __init__(self, core: EngineCore, images: ImageEncoder | None = None) -> None:
        self.core = core
        self.images = images
        self.has_failed = self.has_hung = False  # Failed: it died or hung, and was not stopped.
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._slow_masks = ThreadPoolExecutor(1, "masks")
        self._thread: threading.Thread | None = None
        self._alive = False
        self._alive_lock = threading.Lock()
        self._is_stepping = False
        self._steps = 0
        self._seen_progress: tuple[int, int, int | None] = (0, 0, None)
        self._stalled_seconds = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.core.members or self._is_stepping)

    def start(self, post: Post) -> None:
        self._alive = True
        if disk := self.core.cache.disk:
            disk.start(partial(self._commands.put, _Collect()))
        self._thread = threading.Thread(target=self._run, args=(post,), name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Fails the open requests, and waits for the thread to end."""
        self._refuse_new_work()
        self.core.slots.abandoned[:] = True
        self._commands.put(None)
        if self._thread:
            self._thread.join(_STOP_SECONDS)
        self._slow_masks.shutdown(wait=False, cancel_futures=True)
        if self.images:
            self.images.stop()
        if disk := self.core.cache.disk:
            disk.stop()

    def keep_steps_within(self, seconds: int) -> None:
        """Not every back end shows progress inside a step, so steps stay well below a hang."""
        self.core.scheduler.pacer.max_step_seconds = min(MAX_STEP_SECONDS, seconds / 4)

    def watch(self, seconds: int) -> None:
        """Fails the open requests if a step, or the load that it waits for, stands this long.

        Call it once a second, on the observers' thread. Counting the calls leaves out the time
        for which the whole process was stopped.
        """
        core, thread = self.core, self._thread
        load = core.runner.lock.holder_progress if core.members else None
        progress = self._steps, core.slots.kernel_calls.item(), load() if load else None
        is_stalled = (self._is_stepping or load is not None) and progress == self._seen_progress
        self._stalled_seconds = self._stalled_seconds + 1 if is_stalled else 0
        self._seen_progress = progress
        if not self.has_failed and thread and self._stalled_seconds >= seconds:
            stack = traceback.format_stack(sys._current_frames().get(thread.ident or 0))
            log.error("The engine has hung for %g seconds, in:\n%s", seconds, "".join(stack))
            self.has_failed = self.has_hung = True
            self._refuse_new_work()
            self.fail_open_requests()

    def note_lost_rank(self, cause: str) -> None:
        """Ends the engine even if it is idle. A step would find out by itself."""
        if self._alive:
            self._commands.put(RankLostError(cause))

    def fail_open_requests(self) -> None:
        """For an engine whose own thread cannot. On the observers' thread."""
        _deliver(self._failures())

    def submit(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        with self._alive_lock:
            if not self._alive:
                raise UnavailableError(self._why_stopped)
            self._commands.put(_Begin(context, job, observer))
        self.core.interrupter.make_way_for(len(job.prompt))

    def withdraw(self, context: ExecutionContext) -> None:
        """Ends the context's request, if it has not ended by itself."""
        # In this order, so that a step that is cut short is never followed by another for the slot.
        self._commands.put(_End(context.slot))
        self.core.slots.abandoned[context.slot] = True

    def stats(self) -> EngineStats:
        core, scheduler = self.core, self.core.scheduler
        runner = core.runner.stats()
        stats = EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages=core.cache.pool.size,
            pages_used=core.cache.pool.used,
            cache_bytes=core.cache.held_bytes(),
            prompt_tokens=core.prompt_tokens,
            generation_tokens=core.generation_tokens,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
            draft_tokens=core.draft_tokens,
            accepted_draft_tokens=core.accepted_draft_tokens,
            encoded_images=self.images.encoded_images if self.images else 0,
            graph_bytes=runner.graph_bytes,
            graph_captures=runner.graph_captures,
            graph_evictions=runner.graph_evictions,
            steps=runner.steps,
        )
        if not (disk := core.cache.disk):
            return stats
        return replace(
            stats,
            prompt_cache_restored_tokens=disk.restored_tokens,
            prompt_cache_read_bytes=disk.folder.read_bytes,
            prompt_cache_written_bytes=disk.folder.written_bytes,
            prompt_cache_evictions=disk.folder.evictions,
            prompt_cache_failed_reads=disk.folder.failed_reads,
            prompt_cache_failed_writes=disk.folder.failed_writes,
        )

    def _run(self, post: Post) -> None:
        try:
            while self._alive:
                if not (self._commands.empty() and self._step()):
                    self._handle(self._next_command())
                self._hand_over_slow_masks()
                self._flush(post)
            if disk := self.core.cache.disk:
                for sequence in self.core.scheduler.running:
                    disk.save(sequence)
        except RankLostError as error:
            log.error("The engine died: %s", error)
            self.has_failed = True
        except BaseException:  # A panic in a Rust library is no Exception.
            log.exception("The engine died")
            self.has_failed = True
        self._refuse_new_work()
        self.core.outbox += self._failures()
        self.core.is_outbox_urgent = True
        self._flush(post)

    def _step(self) -> bool:
        if not self.core.members:
            return False
        with (lock := self.core.runner.lock):
            self._steps += 1
            self._is_stepping = True
            # Between two pieces, the tower is not in the lock's line.
            ran = self.core.step(lock.is_shared or bool(self.images and self.images.is_encoding))
        self._is_stepping = False
        if self.images:
            self.images.take_wanted(self._commands.put)
        return ran

    def _next_command(self) -> _Command:
        may_wait_for_disk = self.core.cache.disk and self.core.scheduler.waiting
        with suppress(Empty):
            return self._commands.get(timeout=_DISK_POLL_SECONDS if may_wait_for_disk else None)
        return _Collect()

    def _handle(self, command: _Command) -> None:
        match command:
            case _Begin():
                self.core.begin(*command)
            case RankLostError():
                raise command
            case _End(slot):
                self.core.end(slot)
            case _Resume(context, guide) if context.guide is guide:
                self.core.attempt(context, context.resume)
            case EncodedImage() if self.images:
                self.images.deliver(command)
            case _Collect() if self.core.cache.disk:
                self.core.cache.disk.collect()

    def _hand_over_slow_masks(self) -> None:
        while self.core.newly_paused:
            context = self.core.newly_paused.pop()
            if context.guide:
                self._slow_masks.submit(self._compute_mask, _Resume(context, context.guide))

    def _compute_mask(self, resume: _Resume) -> None:
        try:
            if resume.context.guide is resume.guide:  # Otherwise its client has left.
                resume.guide.compute_mask()
        finally:
            self._commands.put(resume)

    def _refuse_new_work(self) -> None:
        with self._alive_lock:
            self._alive = False

    @property
    def _why_stopped(self) -> str:
        return "The engine has failed." if self.has_failed else "The server is shutting down."

    def _failures(self) -> Deliveries:
        observers = [member.observer for member in list(self.core.members.values())]
        with suppress(Empty):
            while True:
                if isinstance(command := self._commands.get_nowait(), _Begin):
                    observers.append(command.observer)
        return [
            (observer, [Failed(self._why_stopped, is_unavailable=True)]) for observer in observers
        ]

    def _flush(self, post: Post) -> None:
        if deliveries := self.core.outbox:
            post(partial(_deliver, deliveries), self.core.is_outbox_urgent)
            self.core.outbox, self.core.is_outbox_urgent = [], False


def _deliver(deliveries: Deliveries) -> None:
    for observer, events in deliveries:
        observer(events)
