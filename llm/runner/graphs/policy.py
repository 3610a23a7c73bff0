"""Which shape a step is padded to, and the long-prefill bypass. Integers only; no tensors."""

from collections.abc import Iterator
from itertools import product
from typing import Protocol

from llm.runner.graphs.buckets import Bucket, BucketSizes, ForwardBatch
from llm.step import BLOCK_TOKENS, Chunk, blocks_for

_FEWEST_PROMPT_TOKENS = 32
_FEWEST_BLOCKS = 4


class GraphPolicy(Protocol):
    def passes(self, chunks: list[Chunk]) -> list[ForwardBatch]: ...

    def buckets(self) -> list[Bucket]:
        """Every bucket that a pass can have, the most useful first."""

    def may_replay(self, bucket: Bucket) -> bool:
        """Whether any pass with this bucket does not bypass."""


class RaggedPolicy:
    """A step is one pass. Its rows and their contexts are data, so only its tokens are padded."""

    def __init__(
        self,
        tokens: BucketSizes,
        max_decode_tokens: int,
        max_capture_tokens: int,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        self._tokens = tokens
        self._largest_decode = tokens.pad(min(max_decode_tokens, tokens[-1]))
        self._limit = max_capture_tokens
        self._block_tokens = block_tokens

    def passes(self, chunks: list[Chunk]) -> list[ForwardBatch]:
        tokens = self._tokens.pad(sum(chunk.length for chunk in chunks))
        contexts = [blocks_for(c.start, self._block_tokens) for c in chunks if c.is_prompt]
        bypasses = bool(contexts) and tokens + sum(contexts) * self._block_tokens > self._limit
        return [ForwardBatch(chunks, Bucket(tokens), 0, bypasses)]

    def buckets(self) -> list[Bucket]:
        return list(map(Bucket, self._tokens))

    def may_replay(self, bucket: Bucket) -> bool:
        return bucket.tokens <= max(self._limit, self._largest_decode)


class StaticPolicy:
    """Context is padded too. Mixed shapes would be too many, so each prompt has its own pass.

    A decoding pass has a row for each token, and lists up to `max_blocks` blocks for them.
    """

    def __init__(
        self,
        max_step_tokens: int,
        max_decode_tokens: int,
        max_capture_tokens: int,
        max_model_len: int,
        max_blocks: int,
    ) -> None:
        self._row_blocks = blocks_for(max_model_len)
        longest = min(max_step_tokens, max_model_len)
        self._prompts = BucketSizes(_FEWEST_PROMPT_TOKENS, longest, has_half_steps=True)
        self._contexts = BucketSizes(_FEWEST_BLOCKS, self._row_blocks)
        self._rows = BucketSizes(1, min(max_decode_tokens, max_step_tokens))
        self._blocks = BucketSizes(_FEWEST_BLOCKS, max(max_blocks, self._row_blocks))
        self._limit = max_capture_tokens

    def passes(self, chunks: list[Chunk]) -> list[ForwardBatch]:
        passes, first_logit = [], 0
        for group in self._groups(chunks):
            bucket = self._bucket(group)
            passes.append(ForwardBatch(group, bucket, first_logit, not self.may_replay(bucket)))
            first_logit += sum(chunk.logits for chunk in group)
        return passes

    def buckets(self) -> list[Bucket]:
        decoding = [
            Bucket(rows, blocks)
            for fewer_rows, rows in zip([0, *self._rows], self._rows, strict=False)
            for blocks in self._blocks
            if fewer_rows < blocks <= self._blocks.pad(self._most_blocks(rows))
        ]
        shapes = product([0, *self._contexts], self._prompts)
        return decoding + [Bucket(tokens, blocks, True) for blocks, tokens in shapes]

    def may_replay(self, bucket: Bucket) -> bool:
        return not bucket.is_prompt or bucket.tokens + bucket.blocks * BLOCK_TOKENS <= self._limit

    def _most_blocks(self, rows: int) -> int:
        return min(rows * self._row_blocks, self._blocks[-1])

    def _groups(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        group: list[Chunk] = []
        blocks = 0
        for chunk in chunks:
            for piece in [chunk] if chunk.is_prompt else _single_tokens(chunk):
                needed = blocks_for(piece.start + 1)
                is_full = blocks + needed > self._blocks[-1] or len(group) == self._rows[-1]
                if group and (is_full or piece.is_prompt or group[0].is_prompt):
                    yield group
                    group, blocks = [], 0
                group.append(piece)
                blocks += needed
        yield group

    def _bucket(self, group: list[Chunk]) -> Bucket:
        first = group[0]
        if first.is_prompt:
            context = self._contexts.pad(blocks_for(first.start)) if first.start else 0
            return Bucket(self._prompts.pad(first.length), context, True)
        blocks = sum(blocks_for(chunk.start + 1) for chunk in group)
        return Bucket(self._rows.pad(len(group)), self._blocks.pad(blocks))


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    """A decoding chunk is longer than one token when it holds a draft."""
    if chunk.length == 1:
        return [chunk]
    return [Chunk(chunk.row, chunk.start + at, 1, 1, False) for at in range(chunk.length)]
