"""The choices in the engine, and one step of them: schedule, execute, apply."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from llm.cache.manager import CacheManager
from llm.engine.context import ExecutionContext, random_draw
from llm.engine.encoder_scheduler import EncoderScheduler
from llm.engine.interruption import StepInterrupter
from llm.engine.pacer import Pacer
from llm.engine.proposers.base import Proposer, StepOutcome
from llm.engine.scheduler import Scheduler
from llm.errors import GenerationError, RequestError
from llm.frontend.events import Event, Failed, Observer, ends_choice
from llm.frontend.job import Job
from llm.runner.model_runner import ModelRunner
from llm.step import NO_TOKEN, SampleRequest, StepPlan

log = logging.getLogger(__name__)

Deliveries = list[tuple[Observer, list[Event]]]


class _Member(NamedTuple):
    context: ExecutionContext
    observer: Observer


class _PendingSample(NamedTuple):
    """A token to sample, and how much of its sequence's draft has been right so far."""

    request: SampleRequest
    draft: list[int]
    accepted: int


class _ExecutedStep(NamedTuple):
    plan: StepPlan
    logits: Any
    # The slots that still need its output. If it started ahead, some may have ended or paused.
    slots: set[int]


class EngineCore:
    """Lives on the engine's thread. What fails for one choice fails that choice only."""

    def __init__(
        self, runner: ModelRunner, token_budget: int, proposers: Iterable[Proposer] = ()
    ) -> None:
        self.runner = runner
        self.slots = runner.slots
        self.backend = runner.backend
        self.cache = CacheManager(self.backend.cache_layout, runner.capacity.pages, self.slots)
        pacer = Pacer(self.backend.attention_break_even)
        scheduler = Scheduler if self.backend.cache_layout.groups else EncoderScheduler
        self.scheduler = scheduler(self.cache, token_budget, pacer, proposers)
        self.interrupter = StepInterrupter(self.slots)
        self.members: dict[int, _Member] = {}
        self.outbox: Deliveries = []
        self.is_outbox_urgent = False  # It holds a choice's first token, or its end.
        self.newly_paused: list[ExecutionContext] = []
        self.prompt_tokens = self.generation_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._accepted: dict[int, int] = {}  # By slot, this step's drafted tokens that were right.
        self._ahead: _ExecutedStep | None = None

    def begin(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        self.members[context.slot] = _Member(context, observer)
        self.scheduler.add(context.sequence)
        for proposer in self.scheduler.proposers:
            proposer.begin(context.sequence, partial(random_draw, job.seed, job.sibling))
        self.attempt(context, context.begin, job)

    def end(self, slot: int) -> None:
        if member := self.members.pop(slot, None):
            self.scheduler.remove(member.context.sequence)
            for proposer in self.scheduler.proposers:
                proposer.end(member.context.sequence)
            member.context.sequence.drop_media()
            member.context.clear()
            self._drop_from_step_ahead(slot)

    def step(self, shares_device: bool = False) -> bool:
        """Runs one step. Returns whether any choice could run."""
        ahead, self._ahead = self._ahead, None
        plan = ahead.plan if ahead else self.scheduler.schedule(shares_device)
        if not plan.chunks:
            return False
        slots = ahead.slots if ahead else {chunk.slot for chunk in plan.chunks}
        try:
            started = time.perf_counter()
            self._apply(ahead or self._execute(plan), started)
        except Exception:
            log.exception("A step failed")
            for slot in slots & self.members.keys():
                self._emit(slot, [Failed("The model failed while computing this request.")])
            self.backend.wait()  # A card that is lost for good ends the engine here.
        for slot in self.members.keys() & self.interrupter.take_interrupted():
            self.scheduler.note_interruption(self.members[slot].context.sequence)
        return True

    def attempt(self, context: ExecutionContext, action: Callable[..., Any], *given: Any) -> bool:
        """Runs one of the context's methods and emits its events. Returns whether it goes on."""
        try:
            events = action(*given)
        except (GenerationError, RequestError) as error:
            events = [Failed.of(error)]
        except BaseException:  # A panic in a Rust library is no Exception.
            log.exception("An execution context failed")
            events = [Failed("The server failed while decoding this request's reply.")]
        if events:
            self._emit(context.slot, events)
        return context.slot in self.members

    def _execute(self, plan: StepPlan) -> _ExecutedStep:
        slots = {chunk.slot for chunk in plan.chunks}
        if not (self.backend.stops_early and self.scheduler.may_interrupt(plan)):
            return _ExecutedStep(plan, self.runner.execute(plan), slots)
        with self.interrupter.allowing(plan.chunks):
            return _ExecutedStep(plan, self.runner.execute(plan), slots)

    def _apply(self, step: _ExecutedStep, started: float) -> None:
        self._accepted = {}
        pending = self._sample(step.logits, self._finish_pooled(step.logits, self._commit(step)))
        # On a card, the step has surely ended only once its tokens have been read.
        if not self.slots.abandoned[step.plan.chunks[0].slot]:
            self.scheduler.pacer.observe(step.plan.chunks, time.perf_counter() - started)
        while pending:
            pending = self._sample(step.logits, pending)
        if proposers := self.scheduler.proposers:
            outcome = StepOutcome(step.plan.chunks, self._accepted, time.perf_counter() - started)
            for proposer in proposers:
                proposer.observe(outcome)

    def _commit(self, step: _ExecutedStep) -> list[_PendingSample]:
        """Records what the step computed, scores prompts, and lists the tokens to sample."""
        pending, end = [], 0
        for slot, start, length, logit_count, is_prompt, _ in step.plan.chunks:
            first, end = end, end + logit_count
            # The back end may have cut the step short, so this chunk's pages cannot be trusted.
            if self.slots.abandoned[slot] or slot not in step.slots:
                continue
            context = self.members[slot].context
            sequence = context.sequence
            if not is_prompt:
                self.cache.commit(sequence, 1)
                self.draft_tokens += length - 1
                draft = sequence.draft[: length - 1]
                pending.append(_PendingSample(SampleRequest(first, slot), draft, accepted=0))
                continue
            self.cache.commit(sequence, length)
            ends_prompt = start + length == sequence.length
            if ends_prompt and sequence.media:
                sequence.media.embeddings.clear()
            scored = range(first, end - 1 if ends_prompt else end)
            rows = [self.backend.view(step.logits, index) for index in scored]
            if (not rows or self.attempt(context, context.score, rows)) and ends_prompt:
                pending.append(_PendingSample(SampleRequest(end - 1, slot), [], accepted=0))
        return pending

    def _finish_pooled(self, logits: Any, pending: list[_PendingSample]) -> list[_PendingSample]:
        """A pooling model samples nothing: a prompt's last row is its result. Returns the rest."""
        if not (pending and self.members[pending[0].request.slot].context.job.pooled_output):
            return pending
        requests = [each.request for each in pending]
        self.backend.fetch(logits, [index for index, _ in requests])
        for index, slot in requests:
            context = self.members[slot].context
            self.prompt_tokens += context.sequence.prompt_length
            self.attempt(context, context.finish_pooled, self.backend.view(logits, index))
        return []

    def _sample(self, logits: Any, pending: list[_PendingSample]) -> list[_PendingSample]:
        """Samples one token for each sequence, exactly as if there were no drafts.

        Where that token is the drafted one, the logits after it are ready. Those are returned.
        """
        requests = [each.request for each in pending]
        read = [index for index, slot in requests if self.members[slot].context.reads_logits]
        self.backend.fetch(logits, read)
        if not (pending := [each for each in pending if self._process(logits, each.request)]):
            self.backend.wait()
            return []
        tokens = self.backend.sample(logits, [each.request for each in pending])
        if self.backend.runs_ahead and (plan := self.scheduler.schedule_ahead(len(pending))).chunks:
            self._ahead = self._execute(plan)
        tokens = list(tokens)
        contexts = [self.members[each.request.slot].context for each in pending]
        ExecutionContext.score_sampled(contexts, tokens)
        following = []
        for ((index, slot), draft, accepted), token in zip(pending, tokens, strict=True):
            context = self.members[slot].context
            sequence = context.sequence
            if not self.attempt(context, self._accept, context, token):
                continue
            if sequence.paused:
                self.newly_paused.append(context)
                self._drop_from_step_ahead(slot)
            if accepted < len(draft) and token == draft[accepted] and not sequence.paused:
                self.cache.commit(sequence, 1)
                self.accepted_draft_tokens += 1
                self._accepted[slot] = accepted + 1
                request = SampleRequest(index + 1, slot)
                following.append(_PendingSample(request, draft, accepted=accepted + 1))
            elif draft:
                self.cache.discard_uncommitted(sequence)
        return following

    def _drop_from_step_ahead(self, slot: int) -> None:
        if self._ahead:
            self._ahead.slots.discard(slot)

    def _process(self, logits: Any, request: SampleRequest) -> bool:
        context = self.members[request.slot].context
        if not context.reads_logits:
            return True
        row = self.backend.view(logits, request.logits_index)
        return self.attempt(context, context.process_logits, row)

    def _accept(self, context: ExecutionContext, token: int) -> list[Event]:
        if token == NO_TOKEN:
            log.error("The model produced logits that are not finite; its weights may be damaged")
            raise GenerationError("The model produced logits that are not finite.")
        if not (context.sequence.generated or context.job.sibling):
            self.prompt_tokens += context.sequence.prompt_length
        if context.job.max_tokens:
            self.generation_tokens += 1
        return context.accept(token)

    def _emit(self, slot: int, events: list[Event]) -> None:
        context, observer = self.members[slot]
        self.outbox.append((observer, events))
        has_ended = ends_choice(events)
        self.is_outbox_urgent |= has_ended or context.sequence.generated <= 1
        if has_ended:
            self.end(slot)
