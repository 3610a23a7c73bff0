"""The choices in the engine, and one step of them: schedule, execute, apply."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llm.cache.manager import CacheManager
from llm.engine.context import ExecutionContext, random_draw
from llm.engine.encoder_scheduler import EncoderScheduler
from llm.engine.interruption import StepInterrupter
from llm.engine.pacer import Pacer
from llm.engine.proposers.base import Proposer, StepOutcome
from llm.engine.scheduler import Scheduler
from llm.errors import GenerationError, RankLostError, RequestError
from llm.frontend.events import Event, Failed, Observer, ends_choice
from llm.frontend.job import Job
from llm.runner.executor import Executor
from llm.runner.media_inputs import media_inputs
from llm.runner.sampling.penalties import penalty_settings
from llm.step import (
    NO_TOKEN,
    Draft,
    Floats,
    PenaltySettings,
    SamplePlan,
    SampleRequest,
    ScoreRequest,
    Scores,
    StepPlan,
    StepResult,
)

log = logging.getLogger(__name__)

Deliveries = list[tuple[Observer, list[Event]]]


@dataclass(slots=True)
class _Member:
    context: ExecutionContext
    observer: Observer


@dataclass(slots=True)
class _Step:
    plan: StepPlan
    # The slots that still need its output. If it started ahead, some may have ended or paused.
    slots: set[int]
    started: float
    scored: dict[int, int]  # By slot, how many of a prompt's tokens it scores.
    drafted: set[int]  # The slots whose chunks hold a draft.
    is_sent: bool = False


class EngineCore:
    """Lives on the engine's thread. What fails for one choice fails that choice only."""

    def __init__(
        self, runner: Executor, token_budget: int, proposers: Iterable[Proposer] = ()
    ) -> None:
        self.runner = runner
        self.slots = runner.slots
        traits = runner.traits
        self.cache = CacheManager(traits.cache_layout, runner.capacity.pages, self.slots)
        pacer = Pacer(traits.attention_break_even)
        scheduler = Scheduler if traits.cache_layout.groups else EncoderScheduler
        self.scheduler = scheduler(self.cache, token_budget, pacer, proposers)
        self.interrupter = StepInterrupter(self.slots)
        self.members: dict[int, _Member] = {}
        self.outbox: Deliveries = []
        self.is_outbox_urgent = False  # It holds a choice's first token, or its end.
        self.newly_paused: list[ExecutionContext] = []
        self.prompt_tokens = self.generation_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._accepted: dict[int, int] = {}  # By slot, this step's drafted tokens that were right.
        self._ahead: _Step | None = None
        # What the next sample plan must tell the runner of the requests that have begun or ended.
        self._new_penalties: dict[int, PenaltySettings | None] = {}

    def begin(self, context: ExecutionContext, job: Job, observer: Observer) -> None:
        self.members[context.slot] = _Member(context, observer)
        self.scheduler.add(context.sequence)
        for proposer in self.scheduler.proposers:
            proposer.begin(context.sequence, partial(random_draw, job.seed, job.sibling))
        self._new_penalties[context.slot] = penalty_settings(job)
        self.attempt(context, context.begin, job)

    def end(self, slot: int) -> None:
        if member := self.members.pop(slot, None):
            self.scheduler.remove(member.context.sequence)
            for proposer in self.scheduler.proposers:
                proposer.end(member.context.sequence)
            member.context.sequence.drop_media()
            member.context.clear()
            self._drop_from_step_ahead(slot)
            self._new_penalties[slot] = None

    def step(self, shares_device: bool = False) -> bool:
        """Runs one step. Returns whether any choice could run."""
        step, self._ahead = self._ahead, None
        if not (step := step or self._new_step(self.scheduler.schedule(shares_device))):
            return False
        try:
            self._run(step, shares_device)
        except RankLostError:
            raise
        except Exception:
            log.exception("A step failed")
            failed, self._ahead = step.slots | (self._ahead.slots if self._ahead else set()), None
            for slot in failed & self.members.keys():
                failure = Failed("The model failed while computing this request.")
                self._emit(self.members[slot], [failure])
            self.runner.wait()  # A card that is lost for good ends the engine here.
        for slot in self.members.keys() & self.interrupter.take_interrupted():
            self.scheduler.note_interruption(self.members[slot].context.sequence)
        return True

    def attempt(self, context: ExecutionContext, action: Callable[..., Any], *given: Any) -> bool:
        """Runs one of the context's methods and emits its events. Returns whether it goes on."""
        try:
            events = action(*given)
        except BaseException as error:  # A panic in a Rust library is no Exception.
            events = [_failure(error)]
        if events:
            self._emit(self.members[context.slot], events)
        return context.slot in self.members

    def _new_step(self, plan: StepPlan) -> _Step | None:
        if not plan.chunks:
            return None
        slots = {chunk.slot for chunk in plan.chunks}
        return _Step(plan, slots, time.perf_counter(), scored={}, drafted=set())

    def _add_media(self, step: _Step | None) -> None:
        """It copies embeddings and may run out of memory, so it is a part of running the step."""
        if step and self.slots.media:
            step.plan = step.plan._replace(media=media_inputs(self.slots.media, step.plan.chunks))

    def _run(self, step: _Step, shares_device: bool) -> None:
        """Most steps are one call of the executor, which also starts the next step if it can."""
        chunks, runs_ahead = step.plan.chunks, self.runner.traits.runs_ahead
        if not step.is_sent:
            self._add_media(step)
            self._send_early(step)
        sampling = self._plan_sampling(step)
        if step.is_sent:
            self._commit(step)
        sampling = self._with_processed_logits(step, sampling)
        if runs_ahead and not self._has_abandoned(step):
            self._ahead = self._new_step(self.scheduler.schedule_ahead(shares_device))
            self._add_media(self._ahead)
        result = self._exchange(step, sampling, self._ahead)
        # On a card, the step has surely ended only once its tokens have been read.
        ended = time.perf_counter()
        if self._ahead:
            self._ahead.is_sent, self._ahead.started = True, ended
        # A step that nobody needs any more may have been cut short, or left over for long.
        if step.slots:
            self.scheduler.pacer.observe(chunks, ended - step.started)
        self._accepted = {}
        if result.scores:
            self._take_prompt_scores(step, result.scores.unpack())
        if sampling.reads:
            self._finish_pooled(step, sampling, result)
        while following := self._take_tokens(step, sampling, result):
            sampling = self._with_processed_logits(step, SamplePlan(following))
            result = self._exchange(step, sampling)
        if proposers := self.scheduler.proposers:
            outcome = StepOutcome(chunks, self._accepted, time.perf_counter() - step.started)
            for proposer in proposers:
                proposer.observe(outcome)

    def _send_early(self, step: _Step) -> None:
        """Sends a step without its sampling, to run ahead of it or so that it can be cut short."""
        traits = self.runner.traits
        if traits.runs_ahead:
            self.runner.step(step.plan, None)
        elif traits.stops_early and self.scheduler.may_interrupt(step.plan):
            with self.interrupter.allowing(step.plan.chunks):
                self.runner.step(step.plan, None)
        else:
            return
        step.is_sent = True

    def _exchange(
        self, step: _Step, sampling: SamplePlan, ahead: _Step | None = None
    ) -> StepResult:
        """Has the runner sample, after computing the step if that is still to be done."""
        if self._new_penalties:
            sampling = sampling._replace(penalties=self._new_penalties)
        plan = None if step.is_sent else step.plan
        result = self.runner.step(plan, sampling, ahead.plan if ahead else None)
        self._new_penalties = {}
        if plan:
            step.is_sent = True
            self._commit(step)
        return result

    def _has_abandoned(self, step: _Step) -> bool:
        """A chunk that was not committed must not be planned again before its slot has ended."""
        slots = [chunk.slot for chunk in step.plan.chunks if chunk.is_prompt]
        return bool(slots and self.slots.abandoned[slots].any())

    def _drop_abandoned(self, step: _Step) -> None:
        step.slots.difference_update(self.slots.abandoned.nonzero()[0].tolist())

    def _plan_sampling(self, step: _Step) -> SamplePlan:
        samples: list[SampleRequest] = []
        reads: list[SampleRequest] = []
        scores: list[ScoreRequest] = []
        drafts: dict[int, Draft] = {}
        self._drop_abandoned(step)
        end = 0
        for chunk in step.plan.chunks:
            slot, first, end = chunk.slot, end, end + chunk.logits
            if slot not in step.slots:
                continue
            if not chunk.is_prompt:
                samples.append(SampleRequest(first, slot))
                if chunk.length > 1:
                    step.drafted.add(slot)
                    context = self.members[slot].context
                    if draft := context.draft_to_verify(context.sequence.draft):
                        drafts[slot] = draft
                continue
            context = self.members[slot].context
            ends_prompt = chunk.start + chunk.length == context.sequence.length
            if scored := range(first, end - 1 if ends_prompt else end):
                scores += context.prompt_scores_wanted(scored)
                step.scored[slot] = len(scored)
            if ends_prompt:
                # A pooling model samples nothing: a prompt's last row is its result.
                wanted = reads if context.job.pooled_output else samples
                wanted.append(SampleRequest(end - 1, slot))
        return SamplePlan(samples, drafts, scores, reads)

    def _commit(self, step: _Step) -> None:
        """Records what the step computes."""
        # The back end may have cut the step short, so those chunks' pages cannot be trusted.
        self._drop_abandoned(step)
        for chunk in step.plan.chunks:
            if chunk.slot not in step.slots:
                continue
            sequence = self.members[chunk.slot].context.sequence
            if not chunk.is_prompt:
                self.cache.commit(sequence, 1)
                self.draft_tokens += chunk.length - 1
                continue
            self.cache.commit(sequence, chunk.length)
            sequence.logits_from += step.scored.get(chunk.slot, 0)
            if sequence.awaits_token and sequence.media:
                sequence.media.embeddings.clear()

    def _with_processed_logits(self, step: _Step, sampling: SamplePlan) -> SamplePlan:
        """Brings the rows to the operator's logits processor, which every context has or none."""
        requests = sampling.samples
        if not (requests and self.members[requests[0].slot].context.processor):
            return sampling
        samples: list[SampleRequest] = []
        edited: list[Floats] = []
        rows = self._exchange(step, SamplePlan(reads=requests)).rows
        for request, row in zip(requests, rows, strict=True):
            context, row = self.members[request.slot].context, row.copy()
            if request.slot in step.slots and self.attempt(context, context.process_logits, row):
                samples.append(request)
                edited.append(row)
        return sampling._replace(samples=samples, edited=edited)

    def _take_prompt_scores(self, step: _Step, scores: list[Scores]) -> None:
        end = 0
        for slot, count in step.scored.items():
            first, end = end, end + count
            if slot in step.slots and slot in self.members:
                context = self.members[slot].context
                self.attempt(context, context.add_prompt_scores, scores[first:end])

    def _finish_pooled(self, step: _Step, sampling: SamplePlan, result: StepResult) -> None:
        for request, row in zip(sampling.reads, result.rows, strict=True):
            if request.slot in step.slots:
                context = self.members[request.slot].context
                self.prompt_tokens += context.sequence.prompt_length
                self.attempt(context, context.finish_pooled, row)

    def _take_tokens(
        self, step: _Step, sampling: SamplePlan, result: StepResult
    ) -> list[SampleRequest]:
        """Returns the rows that follow a right guess and that are still to be sampled."""
        following, logprobs = [], result.logprobs_by_slot()
        for request, token in zip(sampling.samples, result.tokens, strict=True):
            slot = request.slot
            if slot not in step.slots or not (member := self.members.get(slot)):
                continue
            scores = logprobs.get(slot)
            goes_on = self._take_token(member, token, scores[0] if scores else None)
            if not (goes_on and slot in step.drafted):
                continue
            is_right = self._follow_draft(member.context, token)
            for depth, token in enumerate(result.accepted.get(slot, ()), 1):
                goes_on = self._take_token(member, token, scores[depth] if scores else None)
                if not (is_right := goes_on and self._follow_draft(member.context, token)):
                    break
            if is_right:
                following.append(SampleRequest(request.logits_index + 1, slot))
        return following

    def _take_token(self, member: _Member, token: int, scores: Scores | None) -> bool:
        """Returns whether the choice goes on."""
        context = member.context
        if token == NO_TOKEN:
            log.error("The model produced logits that are not finite; its weights may be damaged")
            return self._emit(member, [Failed("The model produced logits that are not finite.")])
        if not (context.sequence.generated or context.job.sibling):
            self.prompt_tokens += context.sequence.prompt_length
        if context.job.max_tokens:
            self.generation_tokens += 1
        try:  # This is `attempt`, without the cost of a further call for every token.
            events = context.accept(token, scores)
        except BaseException as error:
            events = [_failure(error)]
        goes_on = self._emit(member, events)
        if goes_on and context.sequence.paused:
            self.newly_paused.append(context)
            self._drop_from_step_ahead(context.slot)
        return goes_on

    def _follow_draft(self, context: ExecutionContext, token: int) -> bool:
        """Returns whether the token is the drafted one, so that the logits after it stand."""
        sequence, accepted = context.sequence, self._accepted.get(context.slot, 0)
        if sequence.paused or sequence.draft[accepted : accepted + 1] != [token]:
            self.cache.discard_uncommitted(sequence)
            return False
        self.cache.commit(sequence, 1)
        self.accepted_draft_tokens += 1
        self._accepted[context.slot] = accepted + 1
        return True

    def _drop_from_step_ahead(self, slot: int) -> None:
        if self._ahead:
            self._ahead.slots.discard(slot)

    def _emit(self, member: _Member, events: list[Event]) -> bool:
        """Returns whether the choice goes on."""
        self.outbox.append((member.observer, events))
        has_ended = ends_choice(events)
        if has_ended or member.context.sequence.generated <= 1:
            self.is_outbox_urgent = True
        if has_ended:
            self.end(member.context.slot)
        return not has_ended


def _failure(error: BaseException) -> Failed:
    """The event that ends a choice whose context has raised this."""
    if isinstance(error, (GenerationError, RequestError)):
        return Failed.of(error)
    log.error("An execution context failed", exc_info=error)
    return Failed("The server failed while decoding this request's reply.")
