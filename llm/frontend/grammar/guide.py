"""Tracks one choice's position in its grammar."""

import time
from functools import reduce

import numpy as np

from llm.errors import RequestError
from llm.frontend.grammar.branch import Branch
from llm.frontend.grammar.compiler import Grammar
from llm.frontend.text.reply_parser import ReplyParser

# Masks may take this long each on the engine's thread. A guide whose masks have together taken a
# burst longer than that counts as slow.
_SECONDS_PER_MASK = 0.001
_BURST_SECONDS = 0.03


class Guide:
    """Follows a grammar token by token.

    `mask` has a bit for each token that may come next, or is None until it is computed.
    """

    mask: bytes | None

    def __init__(self, grammar: Grammar) -> None:
        self._branches = [branch.copy() for branch in grammar.branches]
        self._is_in_calls = False
        self._join_masks()
        self._overtime = 0.0

    @property
    def is_slow(self) -> bool:
        """Whether its masks should be computed away from the engine's thread."""
        return self._overtime > _BURST_SECONDS

    def consume(self, token: int, parser: ReplyParser) -> bool:
        """Advances past a token that the parser has read. Returns whether the reply is complete."""
        self.mask, self._is_in_calls = None, parser.is_in_calls
        if len(self._branches) > 1:
            alive = [branch for branch in self._branches if branch.allows(token)]
            agreeing = [branch for branch in alive if _agrees(branch, parser)]
            self._branches = agreeing or alive or self._branches
        for branch in self._branches:
            branch.consume(token)
        self.check()
        return any(branch.matcher.is_stopped() for branch in self._branches)

    def compute_mask(self) -> None:
        started = time.thread_time()
        for branch in self._branches:
            branch.compute_mask(self._is_in_calls)
        self._join_masks()
        overtime = self._overtime + time.thread_time() - started - _SECONDS_PER_MASK
        self._overtime = min(max(0, overtime), 2 * _BURST_SECONDS)

    def check(self) -> None:
        for branch in self._branches:
            if branch.matcher.is_error():
                reason = branch.matcher.get_error().partition("\n")[0][:300]
                if "NoExtension" in reason:
                    reason = "it allows no way to go on from the text so far."
                message = f"The grammar could not be followed: {reason}"
                raise RequestError(message, code="grammar_dead_end")

    def _join_masks(self) -> None:
        self.mask = reduce(_union, (branch.mask for branch in self._branches))


def _agrees(branch: Branch, parser: ReplyParser) -> bool:
    """Whether the branch has the reasoning and the calls that the parser has found."""
    has_same_reasoning = parser.has_reasoning in (None, branch.thinks)
    return has_same_reasoning and (branch.may_call or not parser.is_in_calls)


def _union(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.uint8) | np.frombuffer(second, np.uint8)).tobytes()
