"""Which shape a step is padded to, and the long-prefill bypass. Integers only; no tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, Protocol

from msgspec.structs import replace

from llm.runner.graphs.buckets import ALL_LOGITS, Bucket, BucketSizes, ForwardBatch
from llm.step import PAGE_TOKENS, SPARE_LOGITS, Chunk, StepPlan, pages_for

_FEWEST_PROMPT_TOKENS = 32
_FEWEST_PAGES = 4
# A static batch copies the pages that it lists, so beyond this a step takes several batches.
_MOST_LISTED_PAGES = 8192
# Tensor cores multiply 16 rows as fast as one. Each size adds a graph for each count of tokens.
_LOGIT_ROWS = (16, 64, 256)

# Graphs each own their memory, or share one pool, or are compiled code that owns none.
GraphKind = Literal["none", "separate", "shared", "compiled"]


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    step_tokens: int
    decode_tokens: int
    capture_tokens: int  # A step with prompt tokens that is larger than this bypasses the graphs.
    max_model_len: int
    pages: int


class GraphPolicy(Protocol):
    def batches(self, plan: StepPlan) -> list[ForwardBatch]: ...

    def buckets(self) -> list[Bucket]:
        """Every bucket that a batch can have, the most useful first."""

    def may_replay(self, bucket: Bucket) -> bool:
        """Whether any batch with this bucket does not bypass."""


class RaggedPolicy:
    """A step is one batch. Its slots and their contexts are data, so only its tokens are padded.

    A step with prompt tokens bypasses by its padded tokens plus its prompts' padded context.
    `has_half_steps` adds buckets between the large powers of two.
    """

    def __init__(
        self, limits: StepLimits, has_half_steps: bool = False, page_tokens: int = PAGE_TOKENS
    ) -> None:
        self._tokens = BucketSizes(1, limits.step_tokens, has_half_steps)
        self._largest_decode = self._tokens.pad(min(limits.decode_tokens, limits.step_tokens))
        self._limit = limits.capture_tokens
        self._page_tokens = page_tokens

    def batches(self, plan: StepPlan) -> list[ForwardBatch]:
        tokens = self._tokens.pad(sum(chunk.length for chunk in plan.chunks))
        contexts = [pages_for(c.start, self._page_tokens) for c in plan.chunks if c.is_prompt]
        bypasses = bool(contexts) and tokens + sum(contexts) * self._page_tokens > self._limit
        bucket = Bucket(tokens)
        return [ForwardBatch(plan.chunks, bucket, plan.states, bypasses=bypasses, media=plan.media)]

    def buckets(self) -> list[Bucket]:
        return list(map(Bucket, self._tokens))

    def may_replay(self, bucket: Bucket) -> bool:
        return bucket.tokens <= max(self._limit, self._largest_decode)


class NewTokensPolicy(RaggedPolicy):
    """Bypasses by padded new tokens alone, for graphs whose memory does not grow with context.

    Such a graph computes its padding, so there are more sizes of tokens, and sizes of logits too.
    """

    def __init__(self, limits: StepLimits) -> None:
        super().__init__(limits, has_half_steps=True)
        self._most_logits = limits.decode_tokens + SPARE_LOGITS

    def batches(self, plan: StepPlan) -> list[ForwardBatch]:
        tokens = self._tokens.pad(sum(chunk.length for chunk in plan.chunks))
        needed = sum(chunk.logits for chunk in plan.chunks)
        logits = next(rows for rows in self._logit_rows(tokens) if rows >= needed)
        bypasses = tokens > self._limit and any(chunk.is_prompt for chunk in plan.chunks)
        bucket = Bucket(tokens, logits=logits)
        return [ForwardBatch(plan.chunks, bucket, states=plan.states, bypasses=bypasses)]

    def buckets(self) -> list[Bucket]:
        return [
            Bucket(tokens, logits=logits)
            for tokens in self._tokens
            for logits in self._logit_rows(tokens)
        ]

    def _logit_rows(self, tokens: int) -> list[int]:
        if tokens > self._limit:  # Only decoding replays here, and it needs every token's logits.
            return [ALL_LOGITS]
        most = min(tokens, self._most_logits)
        return [*(rows for rows in _LOGIT_ROWS if rows < most), ALL_LOGITS]


class StaticPolicy:
    """Context is padded too. Mixed shapes would be too many, so each prompt is its own batch.

    A decoding batch has a row for each token, and one list of pages for all of them.
    """

    def __init__(self, limits: StepLimits) -> None:
        self._context_pages = pages_for(limits.max_model_len)
        longest = min(limits.step_tokens, limits.max_model_len)
        listed = max(min(limits.pages, _MOST_LISTED_PAGES), self._context_pages)
        self._prompts = BucketSizes(_FEWEST_PROMPT_TOKENS, longest, has_half_steps=True)
        self._contexts = BucketSizes(_FEWEST_PAGES, self._context_pages)
        self._rows = BucketSizes(1, min(limits.decode_tokens, limits.step_tokens))
        self._pages = BucketSizes(_FEWEST_PAGES, listed)
        self._limit = limits.capture_tokens

    def batches(self, plan: StepPlan) -> list[ForwardBatch]:
        batches, first_logit = [], 0
        for group in self._groups(plan.chunks):
            bucket = self._bucket(group)
            bypasses = not self.may_replay(bucket)
            batches.append(ForwardBatch(group, bucket, first_logit=first_logit, bypasses=bypasses))
            first_logit += sum(chunk.logits for chunk in group)
        return batches

    def buckets(self) -> list[Bucket]:
        decoding = [
            Bucket(rows, pages)
            for fewer_rows, rows in zip([0, *self._rows], self._rows, strict=False)
            for pages in self._pages
            if fewer_rows < pages <= self._pages.pad(self._most_pages(rows))
        ]
        shapes = product([0, *self._contexts], self._prompts)
        return decoding + [Bucket(tokens, pages, is_prompt=True) for pages, tokens in shapes]

    def may_replay(self, bucket: Bucket) -> bool:
        return not bucket.is_prompt or bucket.tokens + bucket.pages * PAGE_TOKENS <= self._limit

    def _most_pages(self, rows: int) -> int:
        return min(rows * self._context_pages, self._pages[-1])

    def _groups(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        group: list[Chunk] = []
        pages = 0
        for chunk in chunks:
            for piece in [chunk] if chunk.is_prompt else _single_tokens(chunk):
                needed = pages_for(piece.start + 1)
                is_full = pages + needed > self._pages[-1] or len(group) == self._rows[-1]
                if group and (is_full or piece.is_prompt or group[0].is_prompt):
                    yield group
                    group, pages = [], 0
                group.append(piece)
                pages += needed
        yield group

    def _bucket(self, group: list[Chunk]) -> Bucket:
        first = group[0]
        if first.is_prompt:
            context = self._contexts.pad(pages_for(first.start)) if first.start else 0
            return Bucket(self._prompts.pad(first.length), context, is_prompt=True)
        pages = sum(pages_for(chunk.start + 1) for chunk in group)
        return Bucket(self._rows.pad(len(group)), self._pages.pad(pages))


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    """Splits a decoding chunk, which is longer than one token when it holds a draft."""
    if chunk.length == 1:
        return [chunk]
    positions = range(chunk.start, chunk.start + chunk.length)
    return [replace(chunk, start=position, length=1, logits=1) for position in positions]


@dataclass(frozen=True, kw_only=True)
class GraphSupport:
    """How a back end shapes its steps, and what kind of graphs it has for them."""

    kind: GraphKind = "none"
    policy: Callable[[StepLimits], GraphPolicy] = RaggedPolicy
    compiles_shapes: bool = False  # A shape's first run is slow, so none is left to a request.

    @property
    def holds_memory(self) -> bool:
        return self.kind in ("separate", "shared")
