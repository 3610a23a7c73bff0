"""Decides which tokens each step computes. Integers only; no tensors."""

from collections import deque

from llm.engine.blocks import BlockPool
from llm.engine.pacer import Pacer
from llm.engine.rows import BLOCK_TOKENS, Chunk, blocks_for
from llm.engine.sequence import Sequence


class Scheduler:
    """Each step spends one token budget: on running sequences first, then on waiting ones.

    Both lists are in order of arrival, and a sequence starts only when those before it have
    all their tokens in the step. So only the last running one can be part-way through a prompt.
    """

    def __init__(self, blocks: BlockPool, token_budget: int, pacer: Pacer) -> None:
        self.blocks = blocks
        self.pacer = pacer
        self._token_budget = token_budget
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

    def schedule(self) -> list[Chunk]:
        preempted = self._make_room()
        streaming = any(sequence.is_decoding for sequence in self.running)
        chunks: list[Chunk] = []
        budget, allowance = self._token_budget, self.pacer.allowance
        while budget > 0:
            if len(chunks) == len(self.running):
                out_of_time = streaming and allowance <= 0
                if preempted or out_of_time or not self._admit():
                    break
            sequence = self.running[len(chunks)]
            start, is_prompt = sequence.computed, not sequence.is_decoding
            length = min(sequence.length - start, budget)
            if is_prompt and streaming:
                length = min(length, self.pacer.longest_chunk(start, allowance))
                allowance -= self.pacer.work(start, length)
            budget -= length
            samples = start + length == sequence.length
            chunks.append(Chunk(sequence.row, start, length, samples, is_prompt))
            if not samples:
                break
        return chunks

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

    def _admit(self) -> bool:
        """Starts the first waiting sequence, if there are blocks for all its tokens."""
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        cached = self._cached_prefix(sequence)
        blocks = self.blocks.take(cached, blocks_for(sequence.length) - len(cached))
        if blocks is None:
            return False
        sequence.add_blocks(blocks)
        sequence.computed = len(cached) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += sequence.length
            self.prefix_hits += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        cached: list[int] = []
        # The last token is always computed, for its logits.
        for index in range((sequence.length - 1) // BLOCK_TOKENS):
            if (block := self.blocks.find(sequence.digest(index))) is None:
                break
            cached.append(block)
        return cached

    def _release_blocks(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
