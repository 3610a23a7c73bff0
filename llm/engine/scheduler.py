"""Decides which tokens each step computes. Integers only; no tensors."""

from collections import Counter
from collections.abc import Iterable
from itertools import count

from llm.cache.disk import Restore
from llm.cache.manager import CacheManager
from llm.engine.pacer import MIN_CHUNK_TOKENS, Pacer
from llm.engine.proposers.base import Proposer, propose_drafts
from llm.engine.sequence import Sequence
from llm.fairness import FairOrder, is_much_shorter, rank
from llm.media import Span
from llm.step import DRAFTING_STEP_TOKENS, PAGE_TOKENS, SPARE_LOGITS, Chunk, StepPlan

# Scoring a prompt's token costs about as much again as computing it, which the pacer leaves out.
_PACED_LOGITS = MIN_CHUNK_TOKENS // 2


class Scheduler:
    """Each step spends one token budget: on decoding sequences first, then on prompts.

    Prompts are served in a fair order, so several may be part-way at once.
    """

    def __init__(
        self,
        cache: CacheManager,
        token_budget: int,
        pacer: Pacer,
        proposers: Iterable[Proposer] = (),
    ) -> None:
        self.cache = cache
        self.pacer = pacer
        self._token_budget = token_budget
        self.proposers = list(proposers)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        # Sequences that have just paused, each with the image that the tower must encode.
        self.wanted_images: list[tuple[Sequence, Span]] = []
        self._order = FairOrder()
        self._arrivals = count()
        # The sequences that failed to start, and how many pages were available then. Looking a
        # long prompt up again on every step would slow all the running ones.
        self._blocked: dict[Sequence, int] = {}
        self._has_displaced = False  # In the last step, an image took the place of streams.
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._blocked.clear()
        if self.cache.disk:
            self.cache.disk.note_leave(sequence)
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, shares_device: bool = False) -> StepPlan:
        """Plans the next step. It has no chunks if no sequence can run."""
        self._restart_outgrown()
        may_admit = not self._make_room()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        ready = [sequence for sequence in decoding if not sequence.paused][: self._token_budget]
        budget, is_awaited = self._token_budget - len(ready), bool(decoding) or shares_device
        prompts = self._prompt_chunks(budget, is_awaited, may_admit)
        # Behind a window, prompts take their pages as they go, so they can block each other.
        while not (prompts or decoding) and self._are_blocking_each_other():
            self._preempt()
            prompts = self._prompt_chunks(budget, is_awaited, may_admit=False)
        return self._plan(ready, prompts)

    def schedule_ahead(self, shares_device: bool = False) -> StepPlan:
        """Plans the next step while sequences still await this step's tokens.

        It has no chunks if that takes those tokens: to draft, or to preempt or restart a sequence.
        """
        if self.proposers:
            return self.cache.plan([])
        ready, is_awaited = [], shares_device
        for sequence in self.running:
            if sequence.awaits_token:
                if sequence.ends_with_next_token:
                    continue
                sequence.write_pending()
                rope_room = sequence.room_for_rope_factors - 1
            elif sequence.is_decoding:
                rope_room = sequence.room_for_rope_factors
            else:
                continue
            if rope_room < 0 or not self.cache.reserve(sequence, sequence.computed + 1):
                return self.cache.plan([])
            is_awaited = True
            if not sequence.paused:
                ready.append(sequence)
        budget = max(0, self._token_budget - len(ready))
        return self._plan(ready, self._prompt_chunks(budget, is_awaited, may_admit=True))

    def may_interrupt(self, plan: StepPlan) -> bool:
        """Whether the step is part of a long prompt, and no stream would lose a token with it."""
        if not plan.chunks[0].is_prompt:
            return False
        slots = {chunk.slot for chunk in plan.chunks}
        sequences = [each for each in self.running if each.slot in slots]
        is_long = any(each.length > self._token_budget for each in sequences)
        return is_long and not any(each.is_paced for each in sequences)

    def note_interruption(self, sequence: Sequence) -> None:
        """The prompt then makes headway in small steps, which nothing interrupts."""
        sequence.paced_until = sequence.computed + 2 * self._token_budget
        self.cache.discard_uncommitted(sequence)
        self._order.refund(sequence.tenant)

    def _plan(self, ready: list[Sequence], prompts: list[Chunk]) -> StepPlan:
        room = self._token_budget - sum(chunk.length for chunk in prompts)
        self._has_displaced = bool(prompts) and room < len(ready)
        ready = ready[:room]
        if self.proposers and not prompts and not self.waiting:
            return self.cache.plan(self._drafted_chunks(ready))
        return self.cache.plan([sequence.next_chunk(1, 1, False) for sequence in ready] + prompts)

    def _restart_outgrown(self) -> None:
        """Recomputes each sequence that has just become long for LongRoPE, as transformers does."""
        for sequence in [each for each in self.running if each.room_for_rope_factors < 0]:
            self._send_back(sequence)

    def _make_room(self) -> bool:
        """Reserves each decoding sequence's next token. Returns whether it had to preempt."""
        before = self.preemptions
        for sequence in [each for each in self.running if each.is_decoding]:
            # A sequence that has been preempted is not decoding any more.
            while sequence.is_decoding and not self._reserve_running(sequence, sequence.length):
                self._preempt()
        return self.preemptions > before

    def _are_blocking_each_other(self) -> bool:
        """For prompts of which none could run. One that waits for the tower will go on."""
        return len(self.running) > 1 and not any(each.paused for each in self.running)

    def _preempt(self) -> None:
        """Sets aside the last sequence of the tenant with the most tokens.

        The oldest that runs is spared, so that it always finishes.
        """
        tokens: Counter[str] = Counter()
        for sequence in self.running:
            tokens[sequence.tenant] += sequence.length
        by_age = sorted(self.running, key=lambda each: each.arrival)
        self._send_back(max(by_age[1:] or by_age, key=lambda e: (tokens[e.tenant], rank(e))))
        self.preemptions += 1

    def _reserve_running(self, sequence: Sequence, end: int) -> bool:
        """Short of pages, a running sequence takes those of a restore from disk."""
        if self.cache.reserve(sequence, end):
            return True
        if not self.cache.disk:
            return False
        self.cache.disk.interrupt()
        return self.cache.reserve(sequence, end)

    def _send_back(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.choose_rope_factors()
        sequence.expected_hit = None
        self.waiting.insert(0, sequence)

    def _prompt_chunks(self, budget: int, is_awaited: bool, may_admit: bool) -> list[Chunk]:
        """Gives each prompt in turn as much as still fits in the step."""
        started = {each for each in self.running if each.is_prefilling}
        prompts = [x for x in (*started, *(self.waiting if may_admit else ())) if not x.paused]
        if not prompts:
            return []
        is_paced = self._has_short_and_long(prompts) or is_awaited
        allowance = self.pacer.allowance if is_paced else self.pacer.full_allowance
        chunks: list[Chunk] = []
        spare_logits = _PACED_LOGITS if is_awaited else SPARE_LOGITS
        being_filled: set[bytes] = set()
        while prompts and budget > 0 and allowance > 0:
            choice = self._order.choose(prompts)
            prompts.remove(sequence := choice.claim)
            is_new = sequence not in started
            readiness = self._readiness(sequence) if is_new else Restore.DONE
            if readiness is Restore.NO_ROOM:
                prompts = self._passing(prompts, sequence)
                continue
            if readiness is Restore.IN_FLIGHT or self._pauses_for_image(sequence, is_new):
                continue
            if is_new and not self._attach(sequence, being_filled):
                break
            end = self._chunk_end(sequence, budget, allowance, spare_logits)
            # An image that must be computed whole may never fit beside the streams. They then sit
            # a step out, but never two in a row.
            if end - sequence.computed > budget and (chunks or self._has_displaced):
                if is_new:
                    self.cache.release(sequence)
                continue
            if not self._reserve_prompt(sequence, end, is_new):
                prompts = self._passing(prompts, sequence)
                continue
            start = sequence.computed
            logits = max(0, end - max(start, sequence.logits_from))
            chunks.append(sequence.next_chunk(end - start, logits, True))
            self._order.charge(choice, work := self.pacer.work(start, end - start))
            if end < sequence.length:
                break
            budget -= end - start
            spare_logits -= logits - 1
            allowance -= work
            being_filled.update(
                map(sequence.digest, range(start // PAGE_TOKENS, end // PAGE_TOKENS))
            )
        return chunks

    def _has_short_and_long(self, prompts: list[Sequence]) -> bool:
        """Whether a short prompt would wait for a long one's step, or lately had to."""
        if len(prompts) > 1:
            for sequence in prompts:
                if sequence.expected_hit is None and not sequence.computed:
                    sequence.expected_hit, _ = self.cache.longest_hit(sequence)
        sizes = [sequence.tokens_left for sequence in prompts]
        return any(each.is_paced for each in prompts) or is_much_shorter(min(sizes), max(sizes))

    def _readiness(self, sequence: Sequence) -> Restore:
        if self.cache.pool.available <= self._blocked.get(sequence, -1):
            return Restore.NO_ROOM
        readiness = self.cache.disk.restore(sequence) if self.cache.disk else Restore.DONE
        if readiness is Restore.NO_ROOM:
            self._blocked[sequence] = self.cache.pool.available
        return readiness

    def _pauses_for_image(self, sequence: Sequence, is_new: bool) -> bool:
        """A prompt holds the embeddings of only those images that its next chunk could reach."""
        if not sequence.media:
            return False
        start = self.cache.longest_hit(sequence)[0] if is_new else sequence.computed
        if span := sequence.media.advance(start, start + self._token_budget):
            sequence.paused = True
            self.wanted_images.append((sequence, span))
        return sequence.paused

    def _attach(self, sequence: Sequence, being_filled: set[bytes]) -> bool:
        hit, fork = self.cache.longest_hit(sequence)
        next_page = hit // PAGE_TOKENS
        # If this step computes its next page for another sequence, it can share that page one
        # step later. This is how the choices for one prompt share it.
        if next_page < sequence.reusable_pages and sequence.digest(next_page) in being_filled:
            return False
        self.cache.attach(sequence, hit, fork)
        return True

    def _chunk_end(self, sequence: Sequence, budget: int, allowance: float, spare: int) -> int:
        start = sequence.computed
        longest = min(budget, self.pacer.longest_chunk(start, allowance))
        end = min(sequence.length, start + longest, max(start, sequence.logits_from) + spare + 1)
        return sequence.media.chunk_end(start, end) if sequence.media else end

    def _reserve_prompt(self, sequence: Sequence, end: int, is_new: bool) -> bool:
        if not is_new:
            return self._reserve_running(sequence, end)
        if has_room := self.cache.reserve(sequence, end):
            self._admit(sequence)
        else:
            self.cache.release(sequence)
            self._blocked[sequence] = self.cache.pool.available
        return has_room

    def _passing(self, prompts: list[Sequence], blocked: Sequence) -> list[Sequence]:
        """Which prompts may go on while one lacks pages.

        Those that have started may. Short ones may too, while it waits for older sequences anyway.
        """
        waits_anyway = any(each.arrival < blocked.arrival for each in self.running)
        return [
            each
            for each in prompts
            if each in self.running
            or (waits_anyway and is_much_shorter(each.tokens_left, blocked.tokens_left))
        ]

    def _admit(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.note_admission()
            self.prefix_queries += sequence.length
            self.prefix_hits += sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _drafted_chunks(self, sequences: list[Sequence]) -> list[Chunk]:
        room = min(DRAFTING_STEP_TOKENS, self._token_budget) - len(sequences)
        propose_drafts(self.proposers, sequences, room)
        chunks = []
        for sequence in sequences:
            draft = sequence.draft
            while draft and not self.cache.reserve(sequence, sequence.length + len(draft), True):
                draft.pop()
            chunks.append(sequence.next_chunk(1 + len(draft), 1 + len(draft), False))
        return chunks
