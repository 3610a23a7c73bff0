"""The memory that outlives a step, at the fixed addresses that graphs record."""

from collections.abc import Sequence
from ctypes import addressof
from itertools import chain

import numpy as np
import torch

from llm.backends.cpu.abi import Heads, Layout, Step
from llm.backends.cpu.memory import reserve, round_up, staggered
from llm.models.spec import ModelSpec
from llm.step import BLOCK_TOKENS, Chunk, SampleRequest, SlotTable, Tokens

_LENGTHS, _LOGITS = (
    slice(Chunk._fields.index(name), None, len(Chunk._fields)) for name in ("length", "logits")
)


def layer_block_bytes(spec: ModelSpec, layout: Layout) -> int:
    """See kernels/kv_cache.h."""
    widths = spec.head_dim + round_up(spec.head_dim, layout.panel)
    return spec.kv_heads * BLOCK_TOKENS * widths * torch.bfloat16.itemsize


class SharedState:
    def __init__(
        self, spec: ModelSpec, layout: Layout, rows: SlotTable, blocks: int, threads: int
    ) -> None:
        self.spec = spec
        self.rows = rows
        self.caches = staggered(len(spec.layers), blocks * layer_block_bytes(spec, layout))
        logits = reserve(rows.max_logits * round_up(spec.vocab_size, layout.panel) * 4)
        self.logits = logits.view(np.float32).reshape(rows.max_logits, -1)[:, : spec.vocab_size]
        self._picks = np.zeros(rows.count * len(SampleRequest._fields), np.int32)
        self._chunks = np.zeros(rows.count * len(Chunk._fields), np.int32)
        positions = rows.tokens.shape[1]
        self._rope_tables = spec.rope_tables(positions)
        self.heads = [
            Heads(
                *(spec.heads, spec.kv_heads, spec.head_dim, layer.rope.width),
                min(layer.window or positions, positions),
                self._rope_tables[layer.rope].data_ptr(),
            )
            for layer in spec.layers
        ]
        self.step = Step(
            threads=threads,
            tokens_stride=positions,
            block_tables_stride=rows.block_tables.shape[1],
            masks_stride=rows.masks.shape[1] // 4,
            chunks=self._chunks.ctypes.data,
            picks=self._picks.ctypes.data,
            tokens=rows.tokens.ctypes.data,
            block_tables=rows.block_tables.ctypes.data,
            sampling=rows.sampling.ctypes.data,
            masks=rows.masks.ctypes.data,
            abandoned=rows.abandoned.ctypes.data,
        )
        self.token_count_address = addressof(self.step) + Step.token_count.offset
        self.logit_count_address = addressof(self.step) + Step.logit_count.offset

    def stage(self, chunks: list[Chunk]) -> None:
        fields = _write(self._chunks, chunks)
        self.step.chunk_count = len(chunks)
        self.step.token_count = sum(fields[_LENGTHS])
        self.step.logit_count = sum(fields[_LOGITS])

    def stage_picks(self, picks: list[SampleRequest]) -> None:
        _write(self._picks, picks)
        self.step.pick_count = len(picks)


def _write(array: Tokens, records: Sequence[tuple[int, ...]]) -> list[int]:
    fields = list(chain.from_iterable(records))
    array[: len(fields)] = fields
    return fields
