"""All that changes between two batches, in one buffer that every graph reads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm.backends.cuda.tiles import SMALL_STEP_TOKENS, Tiling
from llm.backends.device import Device
from llm.backends.tensors.layout import Indices, TokenLayout, runs
from llm.ops.context import TensorContext, TokenInputs
from llm.ops.table import OpTable
from llm.runner.graphs.buckets import ForwardBatch
from llm.runner.state_indices import NO_STATE, index_states
from llm.step import PAGE_TOKENS, PENDING, SlotTable

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


class BatchInputs(NamedTuple):
    """Padding is zeros, but NO_STATE in `sources` and `targets`."""

    # For each token:
    tokens: Tensor
    token_slots: Tensor
    positions: Tensor
    is_long: Tensor
    adapters: Tensor
    token_pages: Tensor  # Where `pages` lists the pages that its keys and values are written to.
    # For each token, if the model has recurrent layers:
    chunk_offsets: Tensor  # How many tokens of its chunk come before it.
    sources: Tensor  # Where `pages` lists the state that its chunk starts from, or NO_STATE.
    targets: Tensor  # Where `pages` lists the state that is saved after it, or NO_STATE.
    # For each chunk, if the model has recurrent layers:
    chunk_firsts: Tensor
    chunk_lengths: Tensor

    logit_rows: Tensor
    # As `tiles.py` lists them:
    short_tiles: Tensor
    long_tiles: Tensor
    merges: Tensor
    # The spare page for each table, then each chunk's pages as [position // 32, table], and then
    # each recurrent state's pages. Only the part in use is copied.
    pages: Tensor
    tables: int
    tiling: Tiling


class CudaContext(TensorContext):
    """`latest_tokens` has each slot's newest token, which replaces a PENDING one."""

    def __init__(self, kernels: OpTable, batch: BatchInputs, latest_tokens: Tensor) -> None:
        latest = latest_tokens.index_select(0, batch.token_slots)
        inputs = TokenInputs(
            tokens=torch.where(batch.tokens == PENDING, latest, batch.tokens),
            positions=batch.positions,
            is_long=batch.is_long,
            logit_rows=batch.logit_rows,
            adapters=batch.adapters,
        )
        super().__init__(kernels, inputs)
        self.batch = batch


class InputBuffer:
    """`tiling` gives the sizes of attention's tiles in a batch of so many tokens."""

    def __init__(
        self,
        device: Device,
        slots: SlotTable,
        *,
        spare_page: int,
        state_pages: int,
        most_tokens: int,
        tiling: Callable[[int], Tiling],
    ) -> None:
        self._device = device
        self._slots = slots
        self._tables = len(slots.page_tables)
        self._spare_pages = np.full(self._tables, spare_page, np.int32)
        self._state_pages = state_pages
        self._tiling = tiling
        # A small step has tiles of another size, and may have more of them than the largest.
        fields = max(self._slices(n)[1] for n in (most_tokens, min(most_tokens, SMALL_STEP_TOKENS)))
        # A chunk reads a state, and a token may write one.
        pages = self._tables + slots.page_tables.size + (slots.count + most_tokens) * state_pages
        self._buffer = device.zeros([fields + pages], torch.int32)

    def views(self, tokens: int) -> BatchInputs:
        """The inputs of a batch that is padded to this many tokens."""
        slices, end = self._slices(tokens)
        return BatchInputs(
            **{name: self._buffer[place] for name, place in slices.items()},
            pages=self._buffer[end:],
            tables=self._tables,
            tiling=self._tiling(tokens),
        )

    def stage(self, batch: ForwardBatch, tokens: int) -> None:
        """Queues the one copy that a batch needs."""
        layout = TokenLayout(self._slots, batch.chunks)
        kv_pages, counts = layout.pages_up_to(layout.starts + layout.lengths)
        pages = np.concatenate([self._spare_pages, kv_pages.T.ravel()])
        chunk_pages = (1 + counts.cumsum() - counts) * self._tables
        pages_before = layout.positions // PAGE_TOKENS * self._tables
        fields: dict[str, Indices] = {
            "tokens": layout.tokens,
            "token_slots": layout.token_slots,
            "positions": layout.positions,
            "is_long": layout.is_long,
            "adapters": layout.adapters,
            "token_pages": chunk_pages.repeat(layout.lengths) + pages_before,
            "logit_rows": layout.logit_rows,
            **self._tiling(tokens).lists(layout, chunk_pages),
        }
        if self._state_pages:
            states = index_states(batch)
            sources = self._locate(states.sources, len(pages))
            fields |= {
                "chunk_offsets": runs(np.zeros_like(layout.lengths), layout.lengths),
                "sources": np.repeat(sources, layout.lengths),
                "targets": self._locate(states.targets, len(pages)),
                "chunk_firsts": layout.firsts,
                "chunk_lengths": layout.lengths,
            }
            pages = np.concatenate([pages, states.pages.ravel()])
        slices, end = self._slices(tokens)
        packed = np.zeros(end + len(pages), np.int32)
        packed[slices["sources"]] = packed[slices["targets"]] = NO_STATE
        for name, values in fields.items():
            packed[slices[name]][: len(values)] = values
        packed[end:] = pages
        self._device.stage(self._buffer[: len(packed)], packed)

    def _locate(self, states: Indices, first: int) -> Indices:
        """Turns states' numbers into their offsets in `pages`, where the first is at `first`."""
        return np.where(states == NO_STATE, NO_STATE, first + states * self._state_pages)

    def _slices(self, tokens: int) -> tuple[dict[str, slice], int]:
        """Where each field of a fixed size lies in the buffer, and where `pages` starts."""
        recurrent_tokens = tokens if self._state_pages else 0
        chunks = min(recurrent_tokens, self._slots.count)
        sizes = {
            **dict.fromkeys(["tokens", "token_slots", "positions"], tokens),
            **dict.fromkeys(["is_long", "adapters", "token_pages"], tokens),
            **dict.fromkeys(["chunk_offsets", "sources", "targets"], recurrent_tokens),
            **dict.fromkeys(["chunk_firsts", "chunk_lengths"], chunks),
            "logit_rows": min(tokens, self._slots.max_logits),
            **self._tiling(tokens).sizes(tokens, self._slots.count, self._slots.max_model_len),
        }
        slices, start = {}, 0
        for name, size in sizes.items():
            slices[name] = slice(start, start + size)
            start += _aligned(size)
        return slices, start


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
