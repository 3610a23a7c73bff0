"""Decides which tokens each step computes. Integers only; no tensors."""

import math
from collections import deque

from llm.cache.pages import BlockPool
from llm.engine.pacer import Pacer
from llm.engine.sequence import Sequence
from llm.step import BLOCK_TOKENS, SPARE_LOGITS, Chunk, blocks_for

# Up to about this many tokens, a step's time goes to reading the weights, so drafts ride for free.
DRAFTING_STEP_TOKENS = 12


class Scheduler:
    """Each step spends one token budget: on running sequences first, then on waiting ones.

    Both lists are in order of arrival, and a sequence starts only when those before it have
    all their tokens in the step. So only the last running one can be part-way through a prompt.
    """

    def __init__(
        self, blocks: BlockPool, token_budget: int, pacer: Pacer, speculates: bool = False
    ) -> None:
        self.blocks = blocks
        self.pacer = pacer
        self._token_budget = token_budget
        self._speculates = speculates
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release_blocks(sequence)

    def schedule(self, shares_device: bool = False) -> list[Chunk]:
        """Empty if every sequence is paused."""
        may_admit = not self._make_room()
        chunks = [
            Chunk(sequence.row, sequence.computed, 1, 1, False)
            for sequence in self.running
            if sequence.is_decoding and not sequence.paused
        ][: self._token_budget]
        budget, spare_logits = self._token_budget - len(chunks), SPARE_LOGITS
        streaming = chunks or any(sequence.is_decoding for sequence in self.running)
        allowance = self.pacer.allowance if streaming or shares_device else math.inf
        sequence = next((s for s in self.running[-1:] if not s.is_decoding), None)
        being_filled: set[bytes] = set()
        while budget > 0:
            if not sequence and may_admit and allowance > 0:
                sequence = self._admit(being_filled)
            if not sequence:
                break
            start = sequence.computed
            longest = min(budget, self.pacer.longest_chunk(start, allowance))
            end = min(
                sequence.length,
                start + longest,
                max(start, sequence.logits_from) + spare_logits + 1,
            )
            logits = max(0, end - max(start, sequence.logits_from))
            chunks.append(Chunk(sequence.row, start, end - start, logits, True))
            if end < sequence.length:
                break
            budget -= end - start
            spare_logits -= logits - 1
            allowance -= self.pacer.work(start, end - start)
            being_filled.update(
                map(sequence.digest, range(start // BLOCK_TOKENS, end // BLOCK_TOKENS))
            )
            sequence = None
        if self._speculates and not any(chunk.is_prompt for chunk in chunks):
            return self._with_drafts(chunks)
        return chunks

    def schedule_ahead(self, sampling: int) -> list[Chunk]:
        """The next step, while `sampling` sequences still await this step's tokens.

        Empty unless it can only be those sequences decoding, with nothing to admit or preempt.
        """
        if self._speculates or self.waiting or sampling < len(self.running):
            return []
        going_on = [sequence for sequence in self.running if not sequence.ends_with_next_token]
        full = [s for s in going_on if s.length == len(s.blocks) * BLOCK_TOKENS]
        if (blocks := self.blocks.take([], len(full))) is None:
            return []
        for sequence, block in zip(full, blocks, strict=True):
            sequence.add_blocks([block])
        for sequence in going_on:
            sequence.write_pending()
        return [Chunk(sequence.row, sequence.length, 1, 1, False) for sequence in going_on]

    def _with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        room = min(DRAFTING_STEP_TOKENS, self._token_budget) - len(chunks)
        if room <= 0 or self.waiting:
            return chunks
        sequences = {sequence.row: sequence for sequence in self.running}
        drafted = []
        for chunk in chunks:
            sequence = sequences[chunk.row]
            sequence.write_draft(room)
            length = len(sequence.draft)
            if (missing := blocks_for(sequence.length + length) - len(sequence.blocks)) > 0:
                sequence.add_blocks(self.blocks.take([], missing) or [])
                length = min(length, len(sequence.blocks) * BLOCK_TOKENS - sequence.length)
            room -= length
            drafted.append(chunk._replace(length=1 + length, logits=1 + length))
        return drafted

    def advance(self, sequence: Sequence, length: int) -> None:
        """Records that a chunk was computed, and publishes the blocks that it filled."""
        already_full = sequence.computed // BLOCK_TOKENS
        sequence.computed += length
        for index in range(already_full, sequence.computed // BLOCK_TOKENS):
            self.blocks.publish(sequence.blocks[index], sequence.digest(index))

    def _make_room(self) -> bool:
        """Gives each running sequence a block for its newest token, preempting the newest."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.length <= len(sequence.blocks) * BLOCK_TOKENS:
                index += 1
            elif blocks := self.blocks.take([], 1):
                sequence.add_blocks(blocks)
            else:
                newest = self.running.pop()
                self._release_blocks(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self, being_filled: set[bytes]) -> Sequence | None:
        """Starts the first waiting sequence, if there are blocks for all its tokens."""
        if not (sequence := next((s for s in self.waiting if not s.paused), None)):
            return None
        cached = self._cached_prefix(sequence)
        # One step later it can share those blocks. So do the choices for one prompt.
        if len(cached) < sequence.reusable_blocks and sequence.digest(len(cached)) in being_filled:
            return None
        blocks = self.blocks.take(cached, blocks_for(sequence.length) - len(cached))
        if blocks is None:
            return None
        sequence.add_blocks(blocks)
        sequence.computed = len(cached) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += sequence.length
            self.prefix_hits += sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        cached: list[int] = []
        for index in range(sequence.reusable_blocks):
            if (block := self.blocks.find(sequence.digest(index))) is None:
                break
            cached.append(block)
        return cached

    def _release_blocks(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
