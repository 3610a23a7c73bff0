"""Padded shapes, and the batches that have them."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from llm.media import TEXT_ALONE, MediaInputs
from llm.step import Chunk, ChunkStates

# Up to about here a matmul's time goes to reading the weights, so padding costs nothing.
_FREE_PADDING_TOKENS = 128
# A bucket with these has as many rows of logits as a step of its tokens can ask for.
ALL_LOGITS = sys.maxsize


class Bucket(NamedTuple):
    """A padded shape. Only static shapes have `pages` and `is_prompt`."""

    tokens: int
    pages: int = 0  # Of a prompt's context, or of all decoding slots together.
    is_prompt: bool = False
    logits: int = ALL_LOGITS

    def __str__(self) -> str:
        kind = "prompt tokens" if self.is_prompt else "tokens"
        pages = f" on {self.pages} pages" if self.pages else ""
        logits = f" with {self.logits} rows of logits" if self.logits < ALL_LOGITS else ""
        return f"{self.tokens} {kind}{pages}{logits}"

    def contains(self, other: "Bucket") -> bool:
        is_larger = self.tokens >= other.tokens and self.pages >= other.pages
        return is_larger and self.is_prompt == other.is_prompt


class ForwardBatch(NamedTuple):
    """Chunks that go through the model together. With none, it is all padding."""

    chunks: list[Chunk]
    bucket: Bucket
    states: Sequence[ChunkStates] = ()  # As in a step plan.
    first_logit: int = 0  # Where its logits lie among its step's.
    bypasses: bool = False
    media: MediaInputs = TEXT_ALONE


class BucketSizes(list[int]):
    """The sizes that one dimension is padded to: powers of two, ending at `largest`."""

    def __init__(self, smallest: int, largest: int, has_half_steps: bool = False) -> None:
        sizes = {smallest << power for power in range(largest.bit_length())}
        if has_half_steps:
            sizes |= {size * 3 // 2 for size in sizes if size >= _FREE_PADDING_TOKENS}
        super().__init__([*sorted(size for size in sizes if size < largest), largest])

    def pad(self, size: int) -> int:
        return self[bisect_left(self, size)]
