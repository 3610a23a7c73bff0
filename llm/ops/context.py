"""What the definitions read of a step, and the forms in which they find its state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.cache.layout import Placement
from llm.ops.table import ForwardContext, OpTable
from llm.step import PAGE_TOKENS, Chunk, ChunkStates, Tokens


class TokenInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    is_long: Tensor  # Whether the token's sequence has LongRoPE's long factors.
    logit_rows: Tensor  # The tokens whose logits the chunks ask for.
    adapters: Any = None  # The handle of each token's adapter.


class KvPages(NamedTuple):
    """The `data` of a `KvState`: views of the cache, each [page, token, head, dim]."""

    keys: Tensor
    values: Tensor
    table: int  # Which page table finds them.


class StatePages(NamedTuple):
    """The `data` of a `RecurrentState`."""

    cache: Tensor  # The whole cache, as [page, float32].
    placement: Placement
    pieces: int
    piece_floats: int

    def read(self, pages: list[int] | None) -> Tensor:
        """A copy of one state, as [piece, value]."""
        if pages is None:
            return self.cache.new_zeros(self.pieces, self.piece_floats)
        return torch.stack(list(self._views(pages)))

    def write(self, pages: list[int], state: Tensor) -> None:
        for view, piece in zip(self._views(pages), state.reshape(self.pieces, -1), strict=True):
            view.copy_(piece)

    def _views(self, pages: list[int]) -> Iterator[Tensor]:
        for page, offset in map(self.placement.locate, range(self.pieces)):
            yield self.cache[pages[page], offset // 4 :][: self.piece_floats]


class TensorContext(ForwardContext):
    """All that the definitions with static shapes need."""

    def __init__(self, kernels: OpTable, inputs: TokenInputs) -> None:
        super().__init__(kernels)
        self.inputs = inputs
        self.row_adapters: Tensor = inputs.adapters  # Those of the rows that are left.


class EagerContext(TensorContext):
    """Adds the step's chunks, for the definitions that take them one at a time."""

    def __init__(
        self,
        kernels: OpTable,
        inputs: TokenInputs,
        *,
        chunks: list[Chunk],
        states: Sequence[ChunkStates],
        page_tables: Tokens,
        upload: Callable[[NDArray[Any]], Tensor],
        second_starts: Sequence[int] | Tokens = (),
    ) -> None:
        super().__init__(kernels, inputs)
        self.chunks = chunks
        self.states = states
        self.second_starts = second_starts  # As in `SlotTable`.
        self._page_tables = page_tables
        self._upload = upload
        self._slot_mappings: dict[tuple[int, Chunk, int], tuple[Tensor, Tensor]] = {}

    def chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        """Each chunk, with its rows of the activations."""
        first = 0
        for chunk in self.chunks:
            yield chunk, slice(first, first + chunk.length)
            first += chunk.length

    def slot_mapping(self, table: int, chunk: Chunk, first: int) -> tuple[Tensor, Tensor]:
        """The page, and the index in it, of each position from `first` to the chunk's end."""
        if (table, chunk, first) not in self._slot_mappings:
            pages, indices = np.divmod(np.arange(first, chunk.start + chunk.length), PAGE_TOKENS)
            pages = self._page_tables[table, chunk.slot, pages]
            self._slot_mappings[table, chunk, first] = self._upload(pages), self._upload(indices)
        return self._slot_mappings[table, chunk, first]
