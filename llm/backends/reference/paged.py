"""Attention over the paged KV cache, in plain tensor code."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm.backends.device import Device
from llm.backends.tensors.layout import TokenLayout
from llm.step import Chunk, SlotTable


class PagedStep:
    def __init__(self, device: Device, rows: SlotTable, chunks: list[Chunk]) -> None:
        layout = TokenLayout(rows, chunks)
        self.tokens = device.upload(layout.tokens).long()
        self.positions = device.upload(layout.positions)
        self.logit_rows = device.upload(layout.logit_rows)
        self._lengths = [chunk.length for chunk in chunks]
        # Of each chunk's row, up to the chunk's end.
        self._cache_places = [
            device.upload(layout.places_of(np.array(row), np.arange(start + length)))
            for row, start, length, *_ in chunks
        ]

    def attend(
        self,
        new: tuple[Tensor, Tensor, Tensor],
        cache: tuple[Tensor, Tensor],
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`new` is the queries, keys and values. Every tensor is [token or place, head, dim]."""
        keys, values = cache
        attended = []
        pieces = (torch.split(each, self._lengths) for each in new)
        for places, queries, new_keys, new_values in zip(self._cache_places, *pieces, strict=True):
            start = len(places) - len(queries)
            keys[places[start:]] = new_keys
            values[places[start:]] = new_values
            visible = places.new_ones(len(queries), len(places), dtype=torch.bool).tril(start)
            if window:
                visible = visible.triu(start - window + 1)
            q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys[places], values[places]))
            if softcap or sinks is not None:
                result = _attend_by_hand(q, k, v, visible, scale, softcap, sinks)
            else:
                result = functional.scaled_dot_product_attention(
                    q, k, v, visible, scale=scale, enable_gqa=True
                )
            attended.append(result[0].transpose(0, 1))
        return torch.cat(attended)


def _attend_by_hand(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return (scores - total).exp().to(v.dtype) @ v
