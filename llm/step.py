"""The arrays that hold one row for each execution context. Back ends read them in place."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 32
# A step has logits for every row, and this many more for prompt logprobs and drafts.
SPARE_LOGITS = 96
# A logit that loses to every other, yet is finite and still beats one that a mask forbids.
BANNED_LOGIT = -1e30
# Stands for a row's newest token while only the device knows it.
PENDING = -2

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]

# Matches `Sampling` in the CPU kernels. `draw` is the next token's uniform random number.
SAMPLING = np.dtype(
    [
        *((name, "f4") for name in ("temperature", "top_p", "min_p")),
        *[("top_k", "i4"), ("draw", "f8"), ("is_masked", "i8")],
    ]
)


class Chunk(NamedTuple):
    """A run of one row's tokens that a step computes. Matches `Chunk` in the CPU kernels."""

    row: int
    start: int
    length: int
    logits: int  # How many of its last tokens need their logits.
    is_prompt: bool


class SampleRequest(NamedTuple):
    """Asks for a token from one of a step's logits, with a row's sampling settings."""

    logits_index: int
    row: int


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    return -(-tokens // block_tokens)


class SlotTable:
    def __init__(self, count: int, max_model_len: int, vocab_size: int) -> None:
        self.count = count
        self.max_logits = count + SPARE_LOGITS
        self.tokens = np.zeros((count, max_model_len), np.int32)
        self.block_tables = np.zeros((count, blocks_for(max_model_len)), np.int32)
        self.sampling = np.zeros(count, SAMPLING)
        # A bit for each token that may be drawn, the lowest first, in whole 32-bit words.
        self.masks = np.zeros((count, 4 * blocks_for(vocab_size, 32)), np.uint8)
        self._is_masked = self.sampling["is_masked"]
        # Set from outside the engine's thread, so that a step nobody waits for can end early.
        self.abandoned = np.zeros(count, np.int32)

    def set_mask(self, row: int, mask: bytes | None) -> None:
        self._is_masked[row] = mask is not None
        if mask is not None:
            self.masks[row] = np.frombuffer(mask, np.uint8, self.masks.shape[1])

    def allow_only(self, row: int, token: int) -> None:
        self.set_mask(row, (1 << token).to_bytes(self.masks.shape[1], "little"))
