"""The execution context: all that one choice needs for itself. Built once, then reused."""

import hashlib
import time
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from llm.engine.sequence import Sequence
from llm.frontend.events import (
    Candidate,
    Echo,
    Event,
    Finished,
    FinishReason,
    Logprobs,
    Timing,
    Token,
)
from llm.frontend.grammar.guide import Guide
from llm.frontend.job import Job
from llm.frontend.text.reply_writer import ReplyWriter
from llm.frontend.text.vocabulary import Vocabulary
from llm.runner.executor import Executor
from llm.runner.sampling.logits_processor import LogitsProcessor
from llm.step import Draft, Floats, ScoreRequest, Scores

_IDLE = Job(prompt=np.empty(0, np.int32), max_tokens=0)
_EMPTY_HASH = hashlib.blake2b(digest_size=8)  # A copy of it is quicker than a new one.


def random_draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). It has no state, so batching and preemption cannot change it."""
    hashed = _EMPTY_HASH.copy()
    hashed.update(b"%d %d %d" % (seed, choice, position))
    return (int.from_bytes(hashed.digest()) >> 11) * 2.0**-53


class ExecutionContext:
    """Any thread may build one; only the engine's thread calls its methods."""

    def __init__(
        self,
        runner: Executor,
        slot: int,
        vocabulary: Vocabulary,
        processor: LogitsProcessor | None,
    ) -> None:
        self.slot = slot
        self.sequence = Sequence(runner.slots, slot, runner.traits.short_limit)
        self._slots = runner.slots
        self._draws = runner.slots.sampling["draw"]
        self._vocabulary = vocabulary
        self._writer = ReplyWriter(vocabulary)
        self.processor = processor
        self.clear()

    def clear(self) -> None:
        self.job = _IDLE
        self.guide: Guide | None = None
        self._prompt_logprobs: list[Logprobs] = []
        self._forced: list[int] = []  # The rest of the markup that ends the reasoning.
        self._writer.reset(_IDLE)
        if self.processor:
            self.processor.reset()

    def begin(self, job: Job) -> None:
        self.job = job
        scores_prompt = job.prompt_logprobs is not None
        self.sequence.reset(job.prompt, scores_prompt, job.max_tokens, job.cache_scope, job.adapter)
        if job.media:
            self.sequence.add_media(job.media)
        self.sequence.tenant, self.sequence.priority = job.tenant, job.priority
        self._slots.sampling[self.slot] = (job.temperature, job.top_p, job.min_p, job.top_k, 0, 0)
        self._slots.abandoned[self.slot] = False
        self._slots.second_starts[self.slot] = job.second_start or len(job.prompt)
        self._writer.reset(job)
        self.guide = Guide(job.grammar) if job.grammar else None
        self._slots.top_logprobs[self.slot] = -1 if job.logprobs is None else job.logprobs
        self._masks = bool(self.guide) or job.reasoning_budget is not None
        self._prepare_draw()

    def prompt_scores_wanted(self, indices: range) -> list[ScoreRequest]:
        """Takes the rows of logits that predict the next unscored tokens of the prompt."""
        first, count = self.sequence.logits_from + 1, self.job.prompt_logprobs or 0
        tokens = self.job.prompt[first : first + len(indices)].tolist()
        return [ScoreRequest(at, token, count) for at, token in zip(indices, tokens, strict=True)]

    def add_prompt_scores(self, scores: Iterable[Scores]) -> None:
        self._prompt_logprobs += [self._logprobs(each) for each in scores]

    def draft_to_verify(self, tokens: list[int]) -> Draft | None:
        """None if the host has a say in each token, so that they must be sampled one by one."""
        if self._masks or self.processor:
            return None
        job, first = self.job, self.sequence.length + 1
        positions = range(first, first + len(tokens))
        draws = [
            random_draw(job.seed, job.sibling, at) if job.temperature else 0 for at in positions
        ]
        return Draft(tokens, draws)

    def process_logits(self, logits: Floats) -> None:
        assert self.processor
        self.processor.apply(*self.sequence.prompt_and_reply(), logits)

    def accept(self, token: int, scores: Scores | None = None) -> list[Event]:
        job, sequence, writer = self.job, self.sequence, self._writer
        events = [] if sequence.generated else self._end_prefill()
        if not job.max_tokens:
            return [*events, self._finished("length")]
        sequence.append(token)
        is_end = self._is_end(token)
        pieces = [] if is_end else writer.feed(token)
        is_whole = is_end or bool(self.guide and self.guide.consume(token, writer.parser))
        is_over = is_whole or writer.stops.stopped or sequence.generated >= job.max_tokens
        if is_over:
            pieces += writer.flush()
        logprobs = writer.release_logprobs(self._logprobs(scores, is_end)) if scores else ()
        events.append(Token(job.choice, pieces, logprobs))
        if not is_over:
            self._prepare_draw()
        elif is_whole and writer.parser.has_whole_calls:
            events.append(self._finished("tool_calls"))
        else:
            events.append(self._finished("stop" if is_whole or writer.stops.stopped else "length"))
        return events

    def finish_pooled(self, row: Floats) -> list[Event]:
        """Takes the row that a pooling model has given for the whole prompt."""
        assert self.job.pooled_output
        self._end_prefill()
        return [replace(self._finished("stop"), pooled=self.job.pooled_output.encode(row))]

    def resume(self) -> None:
        """Goes on once a slow guide's mask has been computed elsewhere."""
        self.sequence.paused = False
        self._prepare_mask()

    def _is_end(self, token: int) -> bool:
        if self.guide and token in self._vocabulary.end_tokens:
            return True  # A grammar allows one only where the reply is whole.
        return token in self.job.end_tokens and not self._writer.parser.is_in_calls

    def _prepare_draw(self) -> None:
        if self.job.temperature:
            self._draws[self.slot] = random_draw(
                self.job.seed, self.job.sibling, self.sequence.length
            )
        if self._masks:
            self._prepare_mask()

    def _prepare_mask(self) -> None:
        guide = self.guide
        if (forced := self._token_that_ends_reasoning()) is not None:
            self._slots.allow_only(self.slot, forced)
        elif not guide:
            self._slots.set_mask(self.slot, None)
        elif guide.mask is None and guide.is_slow:
            self.sequence.paused = True
        else:
            if guide.mask is None:
                guide.compute_mask()
            guide.check()
            self._slots.set_mask(self.slot, guide.mask)

    def _token_that_ends_reasoning(self) -> int | None:
        writer, budget, syntax = self._writer, self.job.reasoning_budget, self.job.syntax
        is_spent = budget is not None and writer.reasoning_tokens >= budget
        may_end = writer.parser.is_thinking and not writer.detokenizer.is_inside_character
        if syntax.reasoning and is_spent and may_end and not self._forced:
            # Without its answer's opener, a model could well begin to think again.
            opener = "" if syntax.calls else syntax.answer.openers[0]
            self._forced = self._vocabulary.encode(syntax.reasoning.closer + opener)
        return self._forced.pop(0) if self._forced else None

    def _logprobs(self, scores: Scores, is_end: bool = False) -> Logprobs:
        data = self._vocabulary.bytes_of_each((scores.token, *scores.likeliest))
        chosen = Candidate(scores.token, data[0], scores.logprob, scores.rank)
        return Logprobs(chosen, scores.likeliest, data[1:], scores.likeliest_logprobs, is_end)

    def _end_prefill(self) -> list[Event]:
        self._first_token_at = time.perf_counter()
        return [] if self.job.echo is None else [self._echo(self.job.echo)]

    def _echo(self, text: str) -> Event:
        tokens, token = self.job.prompt.tobytes(), int(self.job.prompt[0])
        if self.job.prompt_logprobs is None:
            return Echo(self.job.choice, text, tokens)
        first = Logprobs(Candidate(token, self._vocabulary.token_bytes(token), 0, 1))
        return Echo(self.job.choice, text, tokens, (first, *self._prompt_logprobs))

    def _finished(self, reason: FinishReason) -> Finished:
        sequence, reasoning = self.sequence, self._writer.reasoning_tokens
        usage = self.job.usage(sequence.cached_tokens or 0, sequence.generated, reasoning)
        timing = Timing(
            prefill_seconds=self._first_token_at - sequence.admitted_at,
            decode_seconds=time.perf_counter() - self._first_token_at,
        )
        return Finished(
            choice=self.job.choice,
            reason=reason,
            usage=usage,
            stop=self._writer.stops.stopped,
            prompt_length=sequence.prompt_length,
            timing=timing,
        )
