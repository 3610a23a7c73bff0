"""The decoder's ops in plain tensor code."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from llm.engine.rows import BLOCK_TOKENS, Chunk, Rows
from llm.models.spec import ModelSpec
from llm.models.weights import Linear


class TorchOps:
    """`cache` is [layer, key or value, block * BLOCK_TOKENS + offset, KV head, head_dim]."""

    def __init__(
        self, spec: ModelSpec, cache: Tensor, rope_table: Tensor, rows: Rows, chunks: list[Chunk]
    ) -> None:
        self._spec = spec
        self._cache = cache
        self._chunks = chunks
        self._lengths = [chunk.length for chunk in chunks]
        self._cache_places = [_cache_places(rows, chunk) for chunk in chunks]
        spans = [(chunk.row, slice(chunk.start, chunk.start + chunk.length)) for chunk in chunks]
        self._tokens = torch.cat([torch.from_numpy(rows.tokens[span]) for span in spans])
        rotations = torch.cat([rope_table[positions] for _, positions in spans])
        self._cos, self._sin = rotations[:, None].chunk(2, dim=-1)

    def embed(self, table: Linear, scale: float) -> Tensor:
        return table.weight[self._tokens] * scale

    def rms_norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(hidden, [len(weight)], weight, epsilon)

    def linear(self, inputs: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(inputs, *matrix)

    def swiglu(self, inputs: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(inputs, gate_up).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def add_linear(self, hidden: Tensor, inputs: Tensor, matrix: Linear, scale: float) -> Tensor:
        return hidden + self.linear(inputs, matrix) * scale

    def attention(self, qkv: Tensor, layer: int, scale: float) -> Tensor:
        spec = self._spec
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        pieces = [torch.split(x, self._lengths) for x in (self._rotate(q), self._rotate(k), v)]
        keys, values = self._cache[layer]
        attended = []
        for places, queries, new_keys, new_values in zip(self._cache_places, *pieces, strict=True):
            start = len(places) - len(queries)
            keys[places[start:]] = new_keys
            values[places[start:]] = new_values
            visible = torch.ones(len(queries), len(places), dtype=torch.bool).tril(start)
            by_head = [x.transpose(0, 1)[None] for x in (queries, keys[places], values[places])]
            result = functional.scaled_dot_product_attention(
                by_head[0], by_head[1], by_head[2], visible, scale=scale, enable_gqa=True
            )
            attended.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def sampled_rows(self, hidden: Tensor) -> Tensor:
        ends = zip(self._chunks, accumulate(self._lengths), strict=True)
        return hidden[[end - 1 for chunk, end in ends if chunk.samples]]

    def logits(self, inputs: Tensor, head: Linear, scale: float) -> Tensor:
        return self.linear(inputs, head).float() * scale

    def _rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        halves = [first * self._cos - second * self._sin, second * self._cos + first * self._sin]
        return torch.cat(halves, dim=-1).to(heads.dtype)


def _cache_places(rows: Rows, chunk: Chunk) -> Tensor:
    """Where each of the row's tokens lies in the cache, up to the chunk's end."""
    positions = torch.arange(chunk.start + chunk.length)
    blocks = torch.from_numpy(rows.block_tables[chunk.row])[positions // BLOCK_TOKENS]
    return blocks.long() * BLOCK_TOKENS + positions % BLOCK_TOKENS
