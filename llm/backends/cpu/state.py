"""The memory that outlives a step, at the fixed addresses that graphs record."""

from collections.abc import Sequence
from ctypes import addressof, byref
from typing import Any

import numpy as np

from llm.backends.cpu import memory
from llm.backends.cpu.library import KernelLibrary
from llm.backends.cpu.memory import round_up
from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState
from llm.media import TEXT_ALONE, MediaInputs
from llm.runner.graphs.buckets import ForwardBatch
from llm.runner.state_indices import index_states
from llm.step import Chunk, Record, SlotTable, Tokens, fields_of

# For a split attention or matmul; see their plans in kernels/. One that needs more is not split.
_PARTIALS_BYTES_FOR_EACH_THREAD = 8 << 20
_FIELDS = Chunk.__struct_fields__
_LENGTHS, _LOGITS = (slice(_FIELDS.index(x), None, len(_FIELDS)) for x in ("length", "logits"))


def kv_bytes(library: KernelLibrary, bits: int, state: KvState) -> int:
    """See kernels/kv_cache.h. Values lie transposed, so MLA's are stored apart from its keys."""
    return int(library.functions.kv_bytes(byref(_kv_cache(library, bits, state))))


def _kv_cache(library: KernelLibrary, bits: int, state: KvState, **place: int) -> Any:
    return library.structs.KvCache(
        kv_heads=state.kv_heads,
        key_dim=state.key_dim,
        value_dim=state.value_dim,
        bits=bits,
        **place,
    )


class SharedState:
    """Holds the cache, the logits and the `Step` struct, and gives each state its `data`."""

    def __init__(
        self,
        library: KernelLibrary,
        layout: CacheLayout,
        slots: SlotTable,
        *,
        pages: int,
        vocab_size: int,
        threads: int,
        kv_bits: int,
        has_ranks: bool = False,
    ) -> None:
        self.slots = slots
        self._media = TEXT_ALONE
        self.cache = memory.reserve(pages * layout.page_bytes)
        logits = memory.reserve(slots.max_logits * round_up(vocab_size, library.layout.panel) * 4)
        self.logits = logits.view(np.float32).reshape(slots.max_logits, -1)[:, :vocab_size]
        self.partials = memory.reserve(_PARTIALS_BYTES_FOR_EACH_THREAD * threads)
        self.slices_done = np.zeros(library.layout.split_panels_for_each_thread * threads, np.int32)
        self._chunks = np.zeros(slots.count * len(_FIELDS), np.int32)
        structs = library.structs
        self.step: Any = structs.Step(
            threads=threads,
            has_ranks=has_ranks,
            chunks=self._chunks.ctypes.data,
            tokens=slots.tokens.ctypes.data,
            abandoned=slots.abandoned.ctypes.data,
            kernel_calls=slots.kernel_calls.ctypes.data,
            tokens_stride=slots.max_model_len,
            page_table_stride=slots.page_tables.shape[2],
            pages_in_state=layout.state_pages,
            page_bytes=layout.page_bytes,
            cache=self.cache.ctypes.data,
        )
        self.step_address = addressof(self.step)
        self.token_count_address = self.step_address + structs.Step.token_count.offset
        self.logit_count_address = self.step_address + structs.Step.logit_count.offset
        for state, placement in layout.placements.items():
            if isinstance(state, KvState):
                table, offset = placement.locate()
                page_table = slots.page_tables[table].ctypes.data
                state.data = _kv_cache(
                    library, kv_bits, state, page_table=page_table, offset=offset
                )
            else:
                state.data = structs.Placement(**placement._asdict())

    def stage(self, batch: ForwardBatch) -> None:
        """Writes a batch where the kernels read it."""
        step, fields = self.step, write_records(self._chunks, batch.chunks)
        step.chunk_count = len(batch.chunks)
        step.is_stopped = False
        lengths = fields[_LENGTHS]
        step.token_count = sum(lengths)
        step.single_count = next((at for at, each in enumerate(lengths) if each > 1), len(lengths))
        step.logit_count = sum(fields[_LOGITS])
        if batch.states:
            self._states = index_states(batch)  # Kept alive for the kernels.
            step.state_pages = self._states.pages.ctypes.data
            step.state_sources = self._states.sources.ctypes.data
            step.state_targets = self._states.targets.ctypes.data
        if batch.media is not self._media:
            self.stage_media(batch.media)

    def stage_media(self, media: MediaInputs) -> None:
        self._media = media  # Kept alive for the kernels.
        for name, array in media._asdict().items():
            setattr(self.step, name, None if array is None else array.ctypes.data)
        self.step.embedding_width = 0 if media.embeddings is None else media.embeddings.shape[1]


def write_records(array: Tokens, records: Sequence[Record]) -> list[int]:
    fields = list(fields_of(records))
    array[: len(fields)] = fields
    return fields
