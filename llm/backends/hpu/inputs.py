"""All that changes between two batches of one shape, packed for one copy to the device."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llm.backends.tensors.layout import Indices, TokenLayout, padded, runs
from llm.cache.layout import GroupLayout
from llm.ops.context import TokenInputs
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import PAGE_TOKENS, SPARE_LOGITS, SlotTable, Tokens, pages_for


class GroupInputs(NamedTuple):
    """The pages that a batch writes and reads in one cache group."""

    written: Tensor  # [table, token]
    listed: Tensor  # [table, page]
    starts: Tensor  # Each listed page's first position.
    owners: Tensor  # The token that reads each listed page, when decoding.


class StaticInputs(NamedTuple):
    tokens: TokenInputs
    logit_targets: Tensor  # Where each row of logits goes among the step's.
    groups: list[GroupInputs]


class InputPacker:
    """Padding lies past every position, in the spare page and in the spare row of logits."""

    def __init__(self, slots: SlotTable, groups: list[GroupLayout], spare_page: int) -> None:
        self._slots = slots
        self._groups = groups
        self._spare_page = spare_page

    def pack(self, batch: ForwardBatch) -> Tokens:
        layout, bucket = TokenLayout(self._slots, batch.chunks), batch.bucket
        logit_targets = batch.first_logit + np.arange(len(layout.logit_rows))
        fields = [
            padded(layout.tokens, bucket.tokens, 0),
            padded(layout.positions, bucket.tokens, self._slots.max_model_len),
            padded(layout.is_long, bucket.tokens, 0),
            padded(layout.adapters, bucket.tokens, 0),
            padded(layout.logit_rows, _logit_count(bucket), 0),
            padded(logit_targets, _logit_count(bucket), self._slots.max_logits),
        ]
        for group in self._groups:
            fields += self._pack_group(group, layout, bucket)
        return np.concatenate(fields)

    def unpack(self, packed: Tensor, bucket: Bucket) -> StaticInputs:
        sizes = [bucket.tokens] * 4 + [_logit_count(bucket)] * 2
        for group in self._groups:
            count = _listed_count(group, bucket)
            sizes += [group.entry_pages * bucket.tokens, group.entry_pages * count, count, count]
        fields = (field.long() for field in packed.split_with_sizes(sizes))
        tokens, positions, is_long, adapters, logit_rows, logit_targets = islice(fields, 6)
        groups = []
        for group in self._groups:
            written, listed, starts, owners = islice(fields, 4)
            groups.append(
                GroupInputs(
                    written=written.view(group.entry_pages, bucket.tokens),
                    listed=listed.view(group.entry_pages, len(starts)),
                    starts=starts,
                    owners=owners,
                )
            )
        inputs = TokenInputs(
            tokens=tokens,
            positions=positions,
            is_long=is_long,
            logit_rows=logit_rows,
            adapters=adapters,
        )
        return StaticInputs(tokens=inputs, logit_targets=logit_targets, groups=groups)

    def _pack_group(self, group: GroupLayout, layout: TokenLayout, bucket: Bucket) -> list[Tokens]:
        tables = self._slots.page_tables[group.first_table :][: group.entry_pages]
        # A prompt lists only its context. A decoding token reads its own keys from the cache too.
        ends = layout.starts if bucket.is_prompt else layout.starts + 1
        firsts: Indices = np.zeros_like(ends)
        if group.window:  # The table's entries behind the window are stale.
            firsts = group.window.first_visible(layout.starts).clip(0) // PAGE_TOKENS
        counts = -(-ends // PAGE_TOKENS) - firsts
        indices, count = runs(firsts, counts), _listed_count(group, bucket)
        written = tables[:, layout.token_slots, layout.positions // PAGE_TOKENS]
        listed = tables[:, np.repeat(layout.slots, counts), indices]
        return [
            *(padded(pages, bucket.tokens, self._spare_page) for pages in written),
            *(padded(pages, count, self._spare_page) for pages in listed),
            padded(indices * PAGE_TOKENS, count, self._slots.max_model_len + 1),
            padded(np.repeat(layout.firsts, counts), count, 0),
        ]


def _logit_count(bucket: Bucket) -> int:
    return min(bucket.tokens, SPARE_LOGITS + 1) if bucket.is_prompt else bucket.tokens


def _listed_count(group: GroupLayout, bucket: Bucket) -> int:
    if not group.window:
        return bucket.pages
    chunks = 1 if bucket.is_prompt else bucket.tokens
    # A window need not start where a page does.
    return min(bucket.pages, chunks * (pages_for(group.window.size) + 1))
