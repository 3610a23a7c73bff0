"""The memory that outlives a step, at the fixed addresses that graphs record."""

from ctypes import addressof

import numpy as np
import torch

from llm.backends.cpu.abi import Heads, Layout, Step
from llm.backends.cpu.memory import reserve, round_up
from llm.engine.rows import BLOCK_TOKENS, Chunk, Rows
from llm.models.spec import ModelSpec


def layer_block_bytes(spec: ModelSpec, layout: Layout) -> int:
    """See kernels/kv_cache.h."""
    widths = spec.head_dim + round_up(spec.head_dim, layout.panel)
    return spec.kv_heads * BLOCK_TOKENS * widths * torch.bfloat16.itemsize


class SharedState:
    def __init__(self, spec: ModelSpec, layout: Layout, rows: Rows, blocks: int) -> None:
        self.rows = rows
        self.caches = [
            reserve(blocks * layer_block_bytes(spec, layout)) for _ in range(spec.layers)
        ]
        logits = reserve(rows.count * round_up(spec.vocab_size, layout.panel) * 4)
        self.logits = logits.view(np.float32).reshape(rows.count, -1)[:, : spec.vocab_size]
        self.sampled_rows = np.zeros(rows.count, np.int32)
        self._chunks = np.zeros((rows.count, len(Chunk._fields)), np.int32)
        self._rope_table = spec.rope.table(rows.tokens.shape[1])
        self.heads = Heads(spec.heads, spec.kv_heads, spec.head_dim, self._rope_table.data_ptr())
        self.step = Step(
            tokens_stride=rows.tokens.shape[1],
            block_tables_stride=rows.block_tables.shape[1],
            chunks=self._chunks.ctypes.data,
            sampled_rows=self.sampled_rows.ctypes.data,
            tokens=rows.tokens.ctypes.data,
            block_tables=rows.block_tables.ctypes.data,
            sampling=rows.sampling.ctypes.data,
            abandoned=rows.abandoned.ctypes.data,
        )
        self.token_count_address = addressof(self.step) + Step.token_count.offset
        self.sampled_count_address = addressof(self.step) + Step.sampled_count.offset

    def stage(self, chunks: list[Chunk]) -> None:
        self._chunks[: len(chunks)] = chunks
        self.step.chunk_count = len(chunks)
        self.step.token_count = sum(chunk.length for chunk in chunks)
        self.step.sampled_count = sum(chunk.samples for chunk in chunks)
