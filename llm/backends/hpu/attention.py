"""Paged attention with static shapes. One object for each cache group serves all its layers."""

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.backends.hpu.cache import StripCache, finite
from llm.backends.hpu.inputs import GroupInputs
from llm.cache.specs import KvState, Window
from llm.ops.attention import AttentionSpec
from llm.step import PAGE_TOKENS

# Finite, so that a row with nothing to see stays finite too.
_UNSEEN = -1e30
# Without the fused kernel, a prompt's queries are cut so that the scores never outgrow this.
_MOST_SCORES = 1 << 28


class GroupAttention:
    """Queries, keys, values and results are all [token, head, dim]."""

    def __init__(self, cache: StripCache, inputs: GroupInputs, positions: Tensor) -> None:
        self._cache = cache
        self._inputs = inputs
        self._positions = positions

    def store(self, state: KvState, keys: Tensor, values: Tensor | None) -> None:
        pages = _of_layer(self._inputs.written, state)
        self._cache.write(state.data.keys, pages, self._positions, keys)
        if values is not None:
            self._cache.write(state.data.values, pages, self._positions, values)

    def attend(
        self, spec: AttentionSpec, queries: Tensor, keys: Tensor | None, values: Tensor | None
    ) -> Tensor:
        """Any keys and values are the batch's own, and are already stored."""
        raise NotImplementedError

    def _listed_positions(self) -> Tensor:
        """Returns [page, token in it]."""
        starts = self._inputs.starts
        return starts[:, None] + _count_to(PAGE_TOKENS, starts)

    def _read_listed(self, state: KvState) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values, each [page, token in it, head, dim]."""
        pages = _of_layer(self._inputs.listed, state)
        keys = self._cache.read_pages(state.data.keys, pages, state.key_dim)
        if state.values_in_keys:
            return keys, keys[..., -state.value_dim :]
        return keys, self._cache.read_pages(state.data.values, pages, state.value_dim)


class PromptAttention(GroupAttention):
    """One chunk attends to its context's pages and to itself."""

    def __init__(
        self,
        cache: StripCache,
        inputs: GroupInputs,
        positions: Tensor,
        *,
        window: Window | None,
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(cache, inputs, positions)
        self._device = device
        self._has_context = len(inputs.starts) > 0
        self._window = window
        self._key_positions = positions
        if self._has_context:
            context = self._listed_positions().flatten()
            # The context's last page goes on into this chunk, whose keys must count once.
            context = context.where(context < positions[:1], positions.amax() + 1)
            self._key_positions = torch.cat([context, positions])
        # Without a mask, the fused kernel is causal.
        self._mask = None
        if self._has_context or (window and window.size < len(positions)):
            is_unseen = _is_unseen(positions[:, None], self._key_positions, window)[None, None]
            self._mask = torch.zeros_like(is_unseen, dtype=dtype).masked_fill(is_unseen, _UNSEEN)

    def attend(
        self, spec: AttentionSpec, queries: Tensor, keys: Tensor | None, values: Tensor | None
    ) -> Tensor:
        state = spec.state
        if keys is None:
            keys = self._read_own(state, state.data.keys, state.key_dim)
        if state.values_in_keys:
            values = keys[..., -state.value_dim :]
        elif values is None:
            values = self._read_own(state, state.data.values, state.value_dim)
        if self._has_context:
            context_keys, context_values = self._read_listed(state)
            keys = torch.cat([context_keys.flatten(0, 1), keys])
            values = torch.cat([context_values.flatten(0, 1), values])
        q, k, v = (each.transpose(0, 1) for each in (queries, keys, values))
        if spec.soft_cap or spec.sinks or state.key_dim != state.value_dim:
            return self._attend_unfused(spec, q, k, v).transpose(0, 1)
        fused = self._device.attend(q[None], k[None], v[None], self._mask, spec.scale)
        return fused[0].transpose(0, 1)

    def _read_own(self, state: KvState, strips: Tensor, dim: int) -> Tensor:
        pages = _of_layer(self._inputs.written, state)
        return self._cache.read_tokens(strips, pages, self._positions, dim)

    def _attend_unfused(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """For what the fused kernel lacks. These and the result are [head, token, dim]."""
        kv_heads, key_count, key_dim = k.shape
        at_once = max(1, _MOST_SCORES // (spec.heads * key_count))
        results = []
        for start in range(0, q.shape[1], at_once):
            # The heads that share a KV head are rows of one matmul, so keys are never repeated.
            products = q[:, start : start + at_once].reshape(kv_heads, -1, key_dim) @ k.mT
            scores = _scores(spec, products).view(spec.heads, -1, key_count)
            positions = self._positions[start : start + at_once, None]
            is_unseen = _is_unseen(positions, self._key_positions, self._window)
            scores = scores.masked_fill(is_unseen, _UNSEEN)
            if spec.sinks:
                sinks = spec.sinks.data[:, None, None].expand(-1, scores.shape[1], 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(-1)[..., :key_count].to(v.dtype)
            weighed = weights.reshape(kv_heads, -1, key_count) @ v
            results.append(weighed.view(spec.heads, -1, v.shape[-1]))
        return torch.cat(results, dim=1)


class FlatAttention(GroupAttention):
    """All decoding rows' pages form one list, so a short row is not padded to the longest."""

    def __init__(
        self,
        cache: StripCache,
        inputs: GroupInputs,
        positions: Tensor,
        *,
        window: Window | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(cache, inputs, positions)
        owner_positions = positions.index_select(0, inputs.owners)[:, None]
        self._is_unseen = _is_unseen(owner_positions, self._listed_positions(), window)[:, None]
        # [row, page]. Multiplying by it sums each row's pages.
        self._sum_rows = (_count_to(len(positions), positions)[:, None] == inputs.owners).float()
        self._sum_rows_narrow = self._sum_rows.to(dtype)

    def attend(
        self, spec: AttentionSpec, queries: Tensor, keys: Tensor | None, values: Tensor | None
    ) -> Tensor:
        rows, owners, by_kv_head = len(queries), self._inputs.owners, (spec.state.kv_heads, -1)
        k, v = (each.transpose(1, 2) for each in self._read_listed(spec.state))
        q = torch.unflatten(queries.index_select(0, owners), 1, by_kv_head)
        # A matmul's result has its inputs' type. In bfloat16 a score of 100 would be off by up to
        # 0.25, and its weight by 28%, and the scores of some models are far larger.
        products = q.float() @ k.float().mT
        scores = finite(_scores(spec, products)).flatten(1, 2).masked_fill(self._is_unseen, _UNSEEN)

        # A softmax over all of a row's pages. Scores are [page, head, token in the page].
        best = scores.new_full((rows, spec.heads), _UNSEEN)
        best = best.scatter_reduce(
            0, owners[:, None].expand(-1, spec.heads), scores.amax(-1), "amax"
        )
        weights = (scores - best.index_select(0, owners)[..., None]).exp()
        totals = self._sum_rows @ weights.sum(-1)
        if spec.sinks:  # One that dwarfs every score makes the total infinite, and the weights 0.
            totals = totals + (spec.sinks.data - best).exp()
        weights = weights / totals.index_select(0, owners)[..., None]

        shares = torch.unflatten(weights.to(v.dtype), 1, by_kv_head) @ v
        return (self._sum_rows_narrow @ shares.flatten(1)).view(rows, spec.heads, -1)


def _of_layer(tables: Tensor, state: KvState) -> Tensor:
    """Picks the layer's row out of [table, page]."""
    return tables.index_select(0, state.data.table)[0]


def _scores(spec: AttentionSpec, products: Tensor) -> Tensor:
    scores = products.float() * spec.scale
    return (scores / spec.soft_cap).tanh() * spec.soft_cap if spec.soft_cap else scores


def _is_unseen(query_positions: Tensor, key_positions: Tensor, window: Window | None) -> Tensor:
    is_unseen = key_positions > query_positions
    if window:
        is_unseen = is_unseen | (key_positions < window.first_visible(query_positions))
    return is_unseen


def _count_to(length: int, like: Tensor) -> Tensor:
    return like.new_ones(length).cumsum(0) - 1
