"""One choice's way through its grammar."""

import time
from functools import reduce

import numpy as np

from llm.errors import GenerationError
from llm.grammar.compiler import Grammar

# A guide may hold the engine up this long for each mask, and now and then for a burst.
_SECONDS_PER_MASK = 0.001
_BURST_SECONDS = 0.03


class Guide:
    """`mask` has a bit for each token that may come next, or is None until it is computed."""

    mask: bytes | None

    def __init__(self, grammar: Grammar) -> None:
        self._matchers = [branch.matcher.deep_copy() for branch in grammar]
        self._set_masks([branch.first_mask for branch in grammar])
        self._overtime = 0.0

    @property
    def is_slow(self) -> bool:
        """Its masks should be computed away from the engine's thread."""
        return self._overtime > _BURST_SECONDS

    def consume(self, token: int, is_in_calls: bool) -> bool:
        """Whether the reply is now complete."""
        self.mask = None
        if len(self._matchers) > 1:
            branches = zip(self._matchers, self._masks, strict=True)
            alive = [matcher for matcher, mask in branches if mask[token >> 3] >> (token & 7) & 1]
            self._matchers = (alive or self._matchers)[: 1 if is_in_calls else None]
        for matcher in self._matchers:
            matcher.consume_token(token)
        self.check()
        return any(matcher.is_stopped() for matcher in self._matchers)

    def compute_mask(self) -> None:
        started = time.thread_time()
        self._set_masks([matcher.compute_bitmask() for matcher in self._matchers])
        overtime = self._overtime + time.thread_time() - started - _SECONDS_PER_MASK
        self._overtime = min(max(0, overtime), 2 * _BURST_SECONDS)

    def check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0][:300]
                raise GenerationError(f"The grammar could not be followed: {reason}")

    def _set_masks(self, masks: list[bytes]) -> None:
        self._masks = masks
        self.mask = reduce(_union, masks)


def _union(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.uint8) | np.frombuffer(second, np.uint8)).tobytes()
