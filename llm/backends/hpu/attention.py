"""Paged attention with static shapes. One is built for each window, and serves all its layers."""

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.backends.hpu.inputs import StaticInputs
from llm.backends.tensors.backend import Cache
from llm.step import BLOCK_TOKENS

# Finite, so that a row with nothing to see stays finite too.
_UNSEEN = -1e30


def finite(values: Tensor) -> Tensor:
    """For what requests share. Masks and sums multiply by zero, which would spread a NaN.

    The request that made it still fails, since its hidden state keeps it.
    """
    return values.nan_to_num(0, 0, 0)


def _is_unseen(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """From their positions."""
    distance = queries - keys
    return (distance < 0) | (distance >= window) if window else distance < 0


def _bias(is_unseen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_unseen, dtype=dtype).masked_fill(is_unseen, _UNSEEN)


def _count_to(length: int, like: Tensor) -> Tensor:
    return like.new_ones(length).cumsum(0) - 1


def _key_positions(inputs: StaticInputs) -> Tensor:
    """[block, token in it]"""
    return inputs.block_starts[:, None] + _count_to(BLOCK_TOKENS, inputs.block_starts)


def _read(cache: Tensor, blocks: Tensor) -> Tensor:
    """[block, token in it, head, dim]"""
    return torch.unflatten(cache, 0, (-1, BLOCK_TOKENS)).index_select(0, blocks)


class PromptAttention:
    """One chunk attends to its context's blocks and to itself, in one fused call."""

    def __init__(
        self, device: Device, inputs: StaticInputs, window: int | None, dtype: torch.dtype
    ) -> None:
        self._device = device
        self._blocks = inputs.blocks
        self._mask = None
        keys = positions = inputs.positions
        if len(self._blocks):
            context = _key_positions(inputs).flatten()
            # The context's last block goes on into this chunk, whose keys must count once.
            context = context.where(context < positions[:1], positions.amax() + 1)
            keys = torch.cat([context, positions])
        if len(self._blocks) or (window and window < len(positions)):
            self._mask = _bias(_is_unseen(positions[:, None], keys, window), dtype)[None, None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, scale: float) -> Tensor:
        if len(self._blocks):
            k = torch.cat([_read(cache[0], self._blocks).flatten(0, 1), k])
            v = torch.cat([_read(cache[1], self._blocks).flatten(0, 1), v])
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        return self._device.attend(q, k, v, self._mask, scale)[0].transpose(0, 1).flatten(1)


class FlatAttention:
    """All rows' blocks form one list, so a short row is not padded to the longest."""

    def __init__(self, inputs: StaticInputs, window: int | None, dtype: torch.dtype) -> None:
        self._blocks = inputs.blocks
        self._owners = owners = inputs.block_owners
        positions = inputs.positions.index_select(0, owners)[:, None]
        is_unseen = _is_unseen(positions, _key_positions(inputs), window)
        self._bias = _bias(is_unseen, torch.float32)[:, None, None]
        # [row, block]. Multiplying by it sums each row's blocks.
        self._sum_rows = (_count_to(len(inputs.positions), owners)[:, None] == owners).float()
        self._sum_rows_narrow = self._sum_rows.to(dtype)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, scale: float) -> Tensor:
        rows, heads, _ = q.shape
        keys, values = (_read(each, self._blocks).transpose(1, 2) for each in cache)
        queries = torch.unflatten(finite(q).index_select(0, self._owners), 1, (keys.shape[1], -1))
        scores = ((queries @ keys.mT).float() * scale + self._bias).flatten(1, 2)

        # A softmax over all of a row's blocks. Scores are [block, head, token in the block].
        owners = self._owners[:, None].expand(-1, heads)
        best = scores.new_full((rows, heads), _UNSEEN)
        best = best.scatter_reduce(0, owners, scores.amax(-1), "amax")
        weights = (scores - best.index_select(0, self._owners)[..., None]).exp()
        totals = self._sum_rows @ weights.sum(-1)
        weights = weights / totals.index_select(0, self._owners)[..., None]

        shares = torch.unflatten(weights.to(q.dtype), 1, (keys.shape[1], -1)) @ values
        return self._sum_rows_narrow @ shares.flatten(1)
