"""Runs the decoder eagerly, in torch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from llm.backends.reference.eager import EagerBackend
from llm.backends.reference.ops import TorchOps
from llm.backends.reference.paged import PagedStep
from llm.engine.rows import Chunk, Rows
from llm.models.checkpoint import Checkpoint
from llm.models.decoder import forward
from llm.models.spec import ModelSpec
from llm.models.weights import Linear, Role, WeightReader


class TensorStore:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def matrix(
        self, linears: Iterable[Linear], count: int = 1, role: Role = "plain"
    ) -> list[Linear]:
        return [
            Linear(self._copy(weight), None if bias is None else self._copy(bias))
            for weight, bias in linears
        ]

    def vector(self, values: Tensor) -> Tensor:
        return values

    def _copy(self, values: Tensor) -> Tensor:
        return values.to(self._dtype, copy=True)


class TorchBackend(EagerBackend):
    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, dtype: torch.dtype, threads: int
    ) -> None:
        kv_shape = (spec.kv_heads, spec.head_dim)
        super().__init__([(kv_shape, kv_shape)] * len(spec.layers), dtype)
        torch.set_num_threads(threads)
        self.description = f"torch, {str(dtype).removeprefix('torch.')}, {threads} threads"
        self.attention_break_even = spec.attention_break_even
        self._spec = spec
        self._weights = WeightReader(checkpoint, spec, TensorStore(dtype)).read()

    def allocate(self, rows: Rows, blocks: int) -> None:
        super().allocate(rows, blocks)
        self._rope_tables = self._spec.rope_tables(rows.tokens.shape[1])

    def run_eager(self, chunks: list[Chunk]) -> Tensor:
        ops = TorchOps(self._spec, self._caches, self._rope_tables, PagedStep(self._rows, chunks))
        return forward(ops, self._spec, self._weights)
