"""All that changes between two passes of one shape, packed for one copy to the device."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from llm.backends.tensors.layout import TokenLayout, padded, runs
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import BLOCK_TOKENS, SPARE_LOGITS, SlotTable, Tokens


class StaticInputs(NamedTuple):
    # For each token.
    tokens: Tensor
    positions: Tensor
    places: Tensor
    # For each row of logits: which token it follows, and where it goes among the step's.
    logit_rows: Tensor
    logit_places: Tensor
    # For each listed block: its id, its first position, and which token reads it when decoding.
    blocks: Tensor
    block_starts: Tensor
    block_owners: Tensor


def unpack(packed: Tensor, bucket: Bucket) -> StaticInputs:
    return StaticInputs(*(part.long() for part in packed.split_with_sizes(_sizes(bucket))))


def pack(part: ForwardBatch, rows: SlotTable, spare_block: int) -> Tokens:
    """Padding lies past every position, in the spare block and in the spare row of logits."""
    layout, past_the_end = TokenLayout(rows, part.chunks), rows.tokens.shape[1]
    # A prompt's own keys come straight from the pass. Decoding reads even those from the cache.
    blocks, counts = layout.blocks_up_to(layout.starts + (not part.bucket.is_prompt))
    fields = [
        (layout.tokens, 0),
        (layout.positions, past_the_end),
        (layout.places, spare_block * BLOCK_TOKENS),
        (layout.logit_rows, 0),
        (part.first_logit + np.arange(len(layout.logit_rows)), rows.max_logits),
        (blocks, spare_block),
        (runs(0 * counts, counts) * BLOCK_TOKENS, past_the_end + 1),
        (np.repeat(layout.firsts, counts), 0),
    ]
    sized = zip(fields, _sizes(part.bucket), strict=True)
    return np.concatenate([padded(values, size, filler) for (values, filler), size in sized])


def _sizes(bucket: Bucket) -> list[int]:
    logits = min(bucket.tokens, SPARE_LOGITS + 1) if bucket.is_prompt else bucket.tokens
    return [bucket.tokens] * 3 + [logits] * 2 + [bucket.blocks] * 3
