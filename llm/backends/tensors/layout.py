"""Where a pass's tokens lie: in their texts, in the KV cache and among the logits."""

import numpy as np
from numpy.typing import NDArray

from llm.step import BLOCK_TOKENS, Chunk, SlotTable, Tokens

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
    """`rows`, `starts`, `lengths` and `firsts` describe each chunk; the rest, each token."""

    def __init__(self, rows: SlotTable, chunks: list[Chunk]) -> None:
        self._block_tables = rows.block_tables
        fields = np.array(chunks, np.int64).reshape(-1, len(Chunk._fields)).T
        self.rows, self.starts, self.lengths, logits, _ = fields
        ends = np.cumsum(self.lengths)
        self.firsts = ends - self.lengths  # Among the pass's tokens.
        self.token_rows = np.repeat(self.rows, self.lengths)
        self.positions = runs(self.starts, self.lengths)
        self.tokens = rows.tokens[self.token_rows, self.positions]
        self.places = self.places_of(self.token_rows, self.positions)
        self.logit_rows = runs(ends - logits, logits)

    def places_of(self, rows: Indices, positions: Indices) -> Indices:
        blocks = self._block_tables[rows, positions // BLOCK_TOKENS]
        places: Indices = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        return places

    def blocks_up_to(self, ends: Indices) -> tuple[Indices, Indices]:
        """The blocks that hold each chunk's row up to a position, and how many each has."""
        counts = -(-ends // BLOCK_TOKENS)
        return self._block_tables[np.repeat(self.rows, counts), runs(0 * counts, counts)], counts
