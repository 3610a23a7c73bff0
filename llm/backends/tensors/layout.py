"""Where a batch's tokens lie: in their texts, in the cache and among the logits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llm.step import PAGE_TOKENS, Chunk, Record, SlotTable, Tokens, fields_of

Indices = NDArray[np.integer]


def runs(starts: Indices, lengths: Indices) -> Indices:
    """The ranges from each start, one after another."""
    indices: Indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def columns(records: Sequence[Record], kind: type[Record]) -> Indices:
    """Gives [field, record]."""
    return np.fromiter(fields_of(records), np.int64).reshape(-1, len(kind.__struct_fields__)).T


def padded(values: Indices, length: int, filler: int) -> Tokens:
    result = np.full(length, filler, np.int32)
    result[: len(values)] = values
    return result


class TokenLayout:
    """`slots`, `starts`, `lengths` and `firsts` describe each chunk; the rest, each token."""

    def __init__(self, slots: SlotTable, chunks: list[Chunk]) -> None:
        self._page_tables = slots.page_tables
        self.slots, self.starts, self.lengths, logits, _, is_long = columns(chunks, Chunk)
        ends = self.lengths.cumsum()
        self.firsts = ends - self.lengths  # Among the batch's tokens.
        self.token_slots = self.slots.repeat(self.lengths)
        self.is_long = is_long.repeat(self.lengths)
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
        tables, slots, slot_pages = self._page_tables.shape  # A recurrent model may have no table.
        indices = runs(self.slots * slot_pages, counts)
        return self._page_tables.reshape(tables, slots * slot_pages).take(indices, axis=1), counts
