"""The KV cache as one tensor that is never updated through a view, which a capture forbids.

The tensor is [row, column]. A strip is 32 rows, and holds some columns of one layer's keys or
values for a page's 32 tokens. Layers that are wider than the tensor take several strips.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm.backends.device import Device
from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState
from llm.step import PAGE_TOKENS


class KvStrips(NamedTuple):
    """The `data` of a `KvState`. Layers differ only in its tensors, so they compile as one."""

    group: int
    table: Tensor  # One number: which of the group's page tables finds the layer.
    keys: Tensor  # Their strips, counted from the start of a page.
    values: Tensor | None  # None if the keys hold them.


def finite(values: Tensor) -> Tensor:
    """For what requests share. Masks and sums multiply by zero, which would spread a NaN.

    The request that made it still fails, since its hidden state keeps it.
    """
    return values.nan_to_num(0, 0, 0)


class StripCache:
    """Making it sets the `data` of every state in the layout."""

    def __init__(self, device: Device, layout: CacheLayout, pages: int, dtype: torch.dtype) -> None:
        states = [state for state in layout.placements if isinstance(state, KvState)]
        columns = math.gcd(*(width for state in states for width in _widths(state)))
        strip_bytes = PAGE_TOKENS * columns * dtype.itemsize
        self._page_strips = layout.page_bytes // strip_bytes
        self._rows = device.zeros([pages * self._page_strips * PAGE_TOKENS, columns], dtype)
        for index, group in enumerate(layout.groups):
            for state, placement in group.placements.items():
                assert isinstance(state, KvState)
                table, offset = placement.locate()
                strips = offset // strip_bytes + np.arange(sum(_widths(state)) // columns)
                keys, values = np.split(strips, [state.kv_heads * state.key_dim // columns])
                state.data = KvStrips(
                    group=index,
                    table=device.upload(np.array([table - group.first_table])),
                    keys=device.upload(keys),
                    values=None if state.values_in_keys else device.upload(values),
                )

    def write(self, strips: Tensor, pages: Tensor, positions: Tensor, heads: Tensor) -> None:
        """Stores each token's heads, which are [token, head, dim], in its page."""
        rows = self._token_rows(strips, pages, positions)
        self._rows.index_copy_(0, rows, finite(heads).reshape(len(rows), -1))

    def read_tokens(self, strips: Tensor, pages: Tensor, positions: Tensor, dim: int) -> Tensor:
        """Returns what `write` stored."""
        rows = self._rows.index_select(0, self._token_rows(strips, pages, positions))
        return rows.view(len(pages), -1, dim)

    def read_pages(self, strips: Tensor, pages: Tensor, dim: int) -> Tensor:
        """Returns [page, token in it, head, dim]."""
        every_strip = self._rows.view(-1, PAGE_TOKENS, self._rows.shape[1])
        found = every_strip.index_select(0, self._strips_in(strips, pages).flatten())
        by_token = found.view(len(pages), len(strips), PAGE_TOKENS, -1).transpose(1, 2)
        return by_token.reshape(len(pages), PAGE_TOKENS, -1, dim)

    def _strips_in(self, strips: Tensor, pages: Tensor) -> Tensor:
        return pages[:, None] * self._page_strips + strips

    def _token_rows(self, strips: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
        first_rows = self._strips_in(strips, pages) * PAGE_TOKENS
        return (first_rows + positions[:, None] % PAGE_TOKENS).flatten()


def _widths(state: KvState) -> list[int]:
    dims = [state.key_dim] if state.values_in_keys else [state.key_dim, state.value_dim]
    return [state.kv_heads * dim for dim in dims]
