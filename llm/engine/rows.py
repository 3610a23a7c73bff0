"""The arrays that hold one row for each execution context. Back ends read them in place."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 32

Tokens = NDArray[np.int32]

# Matches `Sampling` in the CPU kernels. `draw` is the next token's uniform random number.
SAMPLING = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("draw", "f8")]
)


class LogitBias(NamedTuple):
    tokens: Tokens
    values: NDArray[np.float32]


class Chunk(NamedTuple):
    """A run of one row's tokens that a step computes. Matches `Chunk` in the CPU kernels."""

    row: int
    start: int
    length: int
    samples: bool  # It ends at the row's last token, so its logits are wanted.
    is_prompt: bool


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    return -(-tokens // block_tokens)


class Rows:
    def __init__(self, count: int, max_model_len: int) -> None:
        self.count = count
        self.tokens = np.zeros((count, max_model_len), np.int32)
        self.block_tables = np.zeros((count, blocks_for(max_model_len)), np.int32)
        self.sampling = np.zeros(count, SAMPLING)
        self.logit_bias: list[LogitBias | None] = [None] * count
        # Set from outside the engine's thread, so that a step nobody waits for can end early.
        self.abandoned = np.zeros(count, np.int32)
