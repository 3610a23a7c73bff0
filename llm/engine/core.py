"""The choices in the engine, and one step of them: schedule, run, sample."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from llm.engine.context import ExecutionContext
from llm.engine.scheduler import Scheduler
from llm.errors import GenerationError
from llm.frontend.events import Event, Failed, Observer, ends_choice
from llm.frontend.job import Job
from llm.runner.backend import NO_TOKEN, Backend
from llm.runner.graphs.dispatcher import GraphDispatcher
from llm.step import Chunk, SampleRequest, SlotTable

log = logging.getLogger(__name__)

Deliveries = list[tuple[Observer, list[Event]]]


class _Member(NamedTuple):
    context: ExecutionContext
    observer: Observer


class _PendingSample(NamedTuple):
    """A token to sample, and how much of its sequence's draft has been right so far."""

    pick: SampleRequest
    draft: list[int]
    accepted: int


class _Step(NamedTuple):
    chunks: list[Chunk]
    logits: Any
    # Those that still want it. In a step that started ahead, some may have ended or paused.
    rows: set[int]


class EngineCore:
    """Lives on the engine's thread. What fails for one choice fails that choice only."""

    def __init__(
        self,
        rows: SlotTable,
        scheduler: Scheduler,
        dispatcher: GraphDispatcher,
        backend: Backend[Any],
    ) -> None:
        self.rows = rows
        self.scheduler = scheduler
        self.dispatcher = dispatcher
        self.backend = backend
        self.members: dict[int, _Member] = {}
        self.outbox: Deliveries = []
        self.newly_paused: list[ExecutionContext] = []
        self.prompt_tokens = self.generation_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._ahead: _Step | None = None

    def begin(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        self.members[context.row] = _Member(context, observer)
        self.scheduler.add(context.sequence)
        self.attempt(context, context.begin, job)

    def end(self, row: int) -> None:
        if member := self.members.pop(row, None):
            self.scheduler.remove(member.context.sequence)
            member.context.clear()
            self._leave_behind(row)

    def step(self, shares_device: bool = False) -> bool:
        """Whether any choice could run."""
        ahead, self._ahead = self._ahead, None
        if not (chunks := ahead.chunks if ahead else self.scheduler.schedule(shares_device)):
            return False
        rows = ahead.rows if ahead else {chunk.row for chunk in chunks}
        try:
            started = time.perf_counter()
            step = ahead or _Step(chunks, self.dispatcher.run(chunks), rows)
            turns = self._sample(step.logits, self._advance(step))
            # Only now has a card's step surely ended.
            if not self.rows.abandoned[chunks[0].row]:
                self.scheduler.pacer.observe(chunks, time.perf_counter() - started)
            while turns:
                turns = self._sample(step.logits, turns)
        except Exception:
            log.exception("A step failed")
            for row in rows & self.members.keys():
                self._emit(row, [Failed("The model failed while computing this request.")])
            self.backend.wait()  # A card that is lost for good ends the engine here.
        return True

    def attempt(self, context: ExecutionContext, action: Callable[..., Any], *given: Any) -> bool:
        """Runs one of the context's methods, and emits the events that it returns."""
        try:
            events = action(*given)
        except GenerationError as error:
            events = [Failed(str(error))]
        except BaseException:  # A panic in a Rust library is no Exception.
            log.exception("An execution context failed")
            events = [Failed("The server failed while decoding this request's reply.")]
        if events:
            self._emit(context.row, events)
        return context.row in self.members

    def _advance(self, step: _Step) -> list[_PendingSample]:
        """Records what the step computed, scores prompts, and lists the tokens to sample."""
        turns, end = [], 0
        for row, start, length, logit_count, is_prompt in step.chunks:
            first, end = end, end + logit_count
            # The back end may have cut the step short, so this chunk's blocks cannot be trusted.
            if self.rows.abandoned[row] or row not in step.rows:
                continue
            context = self.members[row].context
            sequence = context.sequence
            if not is_prompt:
                self.scheduler.advance(sequence, 1)
                self.draft_tokens += length - 1
                turns.append(
                    _PendingSample(SampleRequest(first, row), sequence.draft[: length - 1], 0)
                )
                continue
            self.scheduler.advance(sequence, length)
            samples = start + length == sequence.length
            views = (self.backend.view(step.logits, at) for at in range(first, end - samples))
            if all(self.attempt(context, context.score, view) for view in views) and samples:
                turns.append(_PendingSample(SampleRequest(end - 1, row), [], 0))
        return turns

    def _sample(self, logits: Any, turns: list[_PendingSample]) -> list[_PendingSample]:
        """Samples as if there were no drafts. After a right guess, the next logits are ready."""
        reading = (turn.pick for turn in turns if self.members[turn.pick.row].context.reads_logits)
        self.backend.fetch(logits, [pick.logits_index for pick in reading])
        if not (turns := [turn for turn in turns if self._steer(logits, turn.pick)]):
            self.backend.wait()
            return []
        tokens = self.backend.sample(logits, [turn.pick for turn in turns])
        if self.backend.runs_ahead and (chunks := self.scheduler.schedule_ahead(len(turns))):
            self._ahead = _Step(chunks, self.dispatcher.run(chunks), {c.row for c in chunks})
        following = []
        for ((index, row), draft, accepted), token in zip(turns, tokens, strict=True):
            context = self.members[row].context
            sequence = context.sequence
            if not self.attempt(context, self._accept, context, token):
                continue
            if sequence.paused:
                self.newly_paused.append(context)
                self._leave_behind(row)
            if accepted < len(draft) and token == draft[accepted] and not sequence.paused:
                self.scheduler.advance(sequence, 1)
                self.accepted_draft_tokens += 1
                following.append(_PendingSample(SampleRequest(index + 1, row), draft, accepted + 1))
            elif draft:
                sequence.drafter.observe(accepted)
        return following

    def _leave_behind(self, row: int) -> None:
        if self._ahead:
            self._ahead.rows.discard(row)

    def _steer(self, logits: Any, pick: SampleRequest) -> bool:
        context = self.members[pick.row].context
        if not context.reads_logits:
            return True
        return self.attempt(context, context.steer, self.backend.view(logits, pick.logits_index))

    def _accept(self, context: ExecutionContext, token: int) -> list[Event]:
        if token == NO_TOKEN:
            log.error("The model produced logits that are not finite")
            raise GenerationError("The model produced logits that are not finite.")
        if not (context.sequence.generated or context.job.sibling):
            self.prompt_tokens += context.sequence.prompt_length
        self.generation_tokens += context.job.max_tokens > 0
        return context.accept(token)

    def _emit(self, row: int, events: list[Event]) -> None:
        self.outbox.append((self.members[row].observer, events))
        if ends_choice(events):
            self.end(row)
