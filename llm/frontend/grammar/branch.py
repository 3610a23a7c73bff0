"""One compiled form of a reply, and the tokens that it allows next."""

from dataclasses import dataclass, replace

from llguidance import LLMatcher


@dataclass(kw_only=True)
class Branch:
    """Each choice works on a copy.

    llguidance never takes a control token for text. But a model that writes about `<tool_call>`
    uses that token, so here it may stand for its text wherever the grammar allows the text.
    """

    matcher: LLMatcher
    thinks: bool
    may_call: bool
    spellings: dict[int, list[int]]  # The text of each such token, in ordinary tokens.
    string_closers: frozenset[int]  # Inside calls, these are never text.
    mask: bytes = b""

    def copy(self) -> "Branch":
        return replace(self, matcher=self.matcher.deep_copy())

    def compute_mask(self, is_in_calls: bool) -> None:
        mask = bytearray(self.matcher.compute_bitmask())
        for token, spelling in self.spellings.items():
            if not (is_in_calls and token in self.string_closers) and self._allows(spelling):
                mask[token // 8] |= 1 << token % 8
        self.mask = bytes(mask)

    def allows(self, token: int) -> bool:
        return self._allows(self._reading(token))

    def consume(self, token: int) -> None:
        self.matcher.consume_tokens(self._reading(token))

    def _reading(self, token: int) -> list[int]:
        is_text = token in self.spellings and not self._allows([token])
        return self.spellings[token] if is_text else [token]

    def _allows(self, tokens: list[int]) -> bool:
        return self.matcher.validate_tokens(tokens) == len(tokens)
