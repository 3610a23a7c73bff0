"""Decides which tokens each step computes. Integers only; no tensors."""

import math
from collections import deque
from collections.abc import Iterable

from llm.cache.disk import Restore
from llm.cache.manager import CacheManager
from llm.engine.pacer import Pacer
from llm.engine.proposers.base import Proposer, propose_drafts
from llm.engine.sequence import Sequence
from llm.step import DRAFTING_STEP_TOKENS, PAGE_TOKENS, SPARE_LOGITS, Chunk, StepPlan


class Scheduler:
    """Each step spends one token budget: on running sequences first, then on waiting ones.

    Sequences run in the order in which they started, and one starts only when those before it
    have all their tokens in the step. So only the last can be part-way through a prompt.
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
        self.waiting: deque[Sequence] = deque()
        # The sequence that last failed to start, and how many pages were available then. Looking
        # a long prompt up again on every step would slow all the running ones.
        self._blocked: tuple[Sequence, int] | None = None
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._blocked = None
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
        allowance = self.pacer.allowance if decoding or shares_device else math.inf
        prompts = self._prompt_chunks(self._token_budget - len(ready), allowance, may_admit)
        if self.proposers and not prompts and not self.waiting:
            return self.cache.plan(self._drafted_chunks(ready))
        return self.cache.plan([sequence.next_chunk(1, 1, False) for sequence in ready] + prompts)

    def schedule_ahead(self, sampling: int) -> StepPlan:
        """Plans the next step while `sampling` sequences still await this step's tokens.

        It has no chunks unless it can only be those sequences decoding, with nothing to admit,
        preempt or restart.
        """
        if self.proposers or self.waiting or sampling < len(self.running):
            return self.cache.plan([])
        going_on = [sequence for sequence in self.running if not sequence.ends_with_next_token]
        for sequence in going_on:
            has_room = sequence.room_for_rope_factors > 0
            if not (has_room and self.cache.reserve(sequence, sequence.length + 1)):
                return self.cache.plan([])
        for sequence in going_on:
            sequence.write_pending()
        return self.cache.plan([sequence.next_chunk(1, 1, False) for sequence in going_on])

    def _restart_outgrown(self) -> None:
        """Recomputes each sequence that has just become long for LongRoPE, as transformers does."""
        for sequence in [each for each in self.running if each.room_for_rope_factors < 0]:
            self._send_back(sequence)

    def _make_room(self) -> bool:
        """Reserves each decoding sequence's next token. Returns whether it had to preempt."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if not sequence.is_decoding or self._reserve_running(sequence, sequence.length):
                index += 1
            else:
                self._send_back(self.running[-1])
                self.preemptions += 1
        return self.preemptions > before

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
        self.waiting.appendleft(sequence)

    def _prompt_chunks(self, budget: int, allowance: float, may_admit: bool) -> list[Chunk]:
        """Goes on with the prompt that is under way, then starts waiting ones while they fit."""
        chunks, spare_logits = [], SPARE_LOGITS
        sequence = next((each for each in self.running[-1:] if not each.is_decoding), None)
        being_filled: set[bytes] = set()
        while budget > 0:
            is_new = sequence is None
            if is_new and may_admit and allowance > 0:
                sequence = self._attach_first_waiting(being_filled)
            if not sequence:
                break
            start = sequence.computed
            first_logit = max(start, sequence.logits_from)
            longest = min(budget, self.pacer.longest_chunk(start, allowance))
            end = min(sequence.length, start + longest, first_logit + spare_logits + 1)
            reserve = self.cache.reserve if is_new else self._reserve_running
            if not reserve(sequence, end):
                if is_new:
                    self.cache.release(sequence)
                    self._blocked = (sequence, self.cache.pool.available)
                break
            if is_new:
                self._admit(sequence)
            logits = max(0, end - first_logit)
            chunks.append(sequence.next_chunk(end - start, logits, True))
            if end < sequence.length:
                break
            budget -= end - start
            spare_logits -= logits - 1
            allowance -= self.pacer.work(start, end - start)
            being_filled.update(
                map(sequence.digest, range(start // PAGE_TOKENS, end // PAGE_TOKENS))
            )
            sequence = None
        return chunks

    def _attach_first_waiting(self, being_filled: set[bytes]) -> Sequence | None:
        if not (sequence := self._first_ready()):
            return None
        hit, fork = self.cache.longest_hit(sequence)
        next_page = hit // PAGE_TOKENS
        # If this step computes its next page for another sequence, it can share that page one
        # step later. This is how the choices for one prompt share it.
        if next_page < sequence.reusable_pages and sequence.digest(next_page) in being_filled:
            return None
        self.cache.attach(sequence, hit, fork)
        return sequence

    def _first_ready(self) -> Sequence | None:
        """Others may pass a sequence that waits for the disk, but not one that waits for pages."""
        blocked, available = self._blocked or (None, 0)
        for sequence in self.waiting:
            if sequence.paused:
                continue
            if sequence is blocked and self.cache.pool.available <= available:
                return None
            match self.cache.disk.restore(sequence) if self.cache.disk else Restore.DONE:
                case Restore.DONE:
                    return sequence
                case Restore.NO_ROOM:
                    self._blocked = (sequence, self.cache.pool.available)
                    return None
        return None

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
