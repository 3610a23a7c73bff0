"""Runs every step eagerly, in torch."""

from typing import NoReturn

import torch
from torch import Tensor

from llm.backends.reference.ops import TorchOps
from llm.backends.reference.sampling import sample_row
from llm.engine.rows import BLOCK_TOKENS, Chunk, Rows
from llm.models.checkpoint import Checkpoint
from llm.models.decoder import forward
from llm.models.spec import ModelSpec
from llm.models.weights import Linear, load_weights


class TensorStore:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def matrix(self, linear: Linear) -> Linear:
        bias = None if linear.bias is None else self.vector(linear.bias)
        return Linear(self.vector(linear.weight), bias)

    def gated_matrix(self, gate_then_up: Linear) -> Linear:
        return self.matrix(gate_then_up)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._dtype, copy=True)


class TorchBackend:
    captures_graphs = False

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, dtype: torch.dtype, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self.description = f"torch, {str(dtype).removeprefix('torch.')}, {threads} threads"
        self.block_bytes = BLOCK_TOKENS * spec.kv_bytes_per_token(dtype)
        self._spec = spec
        self._dtype = dtype
        self._weights = load_weights(checkpoint, spec, TensorStore(dtype))

    def allocate(self, rows: Rows, blocks: int) -> None:
        spec = self._spec
        shape = (spec.layers, 2, blocks * BLOCK_TOKENS, spec.kv_heads, spec.head_dim)
        self._cache = torch.empty(shape, dtype=self._dtype)
        self._rope_table = spec.rope.table(rows.tokens.shape[1])
        self._rows = rows

    def run_eager(self, chunks: list[Chunk]) -> Tensor:
        ops = TorchOps(self._spec, self._cache, self._rope_table, self._rows, chunks)
        return forward(ops, self._spec, self._weights)

    def capture(self, bucket: int) -> NoReturn:
        raise TypeError("the torch back end has no graphs")

    def sample(self, logits: Tensor, rows: list[int]) -> list[int]:
        tokens = []
        for row_logits, row in zip(logits, rows, strict=True):
            if bias := self._rows.logit_bias[row]:
                row_logits[torch.from_numpy(bias.tokens)] += torch.from_numpy(bias.values)
            tokens.append(sample_row(row_logits, *self._rows.sampling[row].item()))
        return tokens
