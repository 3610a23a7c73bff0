"""Where a batch's tokens lie: in their texts, in the cache and among the logits."""

import numpy as np
from numpy.typing import NDArray

from llm.step import PAGE_TOKENS, Chunk, SlotTable, Tokens

Indices = NDArray[np.integer]


def runs(starts: Indices, lengths: Indices) -> Indices:
    """The ranges from each start, one after another."""
    before = np.cumsum(lengths) - lengths
    indices: Indices = np.repeat(starts - before, lengths) + np.arange(lengths.sum())
    return indices


def padded(values: Indices, length: int, filler: int) -> Tokens:
    result = np.full(length, filler, np.int32)
    result[: len(values)] = values
    return result


class TokenLayout:
    """`slots`, `starts`, `lengths` and `firsts` describe each chunk; the rest, each token."""

    def __init__(self, slots: SlotTable, chunks: list[Chunk]) -> None:
        self._page_tables = slots.page_tables
        fields = np.array(chunks, np.int64).reshape(-1, len(Chunk._fields)).T
        self.slots, self.starts, self.lengths, logits, _, is_long = fields
        ends = np.cumsum(self.lengths)
        self.firsts = ends - self.lengths  # Among the batch's tokens.
        self.token_slots = np.repeat(self.slots, self.lengths)
        self.is_long = np.repeat(is_long, self.lengths)
        self.adapters = slots.adapters[self.token_slots]
        self.positions = runs(self.starts, self.lengths)
        self.tokens = slots.tokens[self.token_slots, self.positions]
        self.logit_rows = runs(ends - logits, logits)

    @property
    def token_pages(self) -> Indices:
        """[table, token]: the page that each token's keys and values are written to."""
        return self._page_tables[:, self.token_slots, self.positions // PAGE_TOKENS]

    def pages_up_to(self, ends: Indices) -> tuple[Indices, Indices]:
        """Lists each chunk's pages up to a position, as [table, page], and counts them."""
        counts = -(-ends // PAGE_TOKENS)
        indices = runs(np.zeros_like(counts), counts)
        return self._page_tables[:, np.repeat(self.slots, counts), indices], counts
