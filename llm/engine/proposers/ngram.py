"""Guesses a reply's next tokens: those that followed the last time its newest few appeared."""

from llm.step import Tokens

# Longest first: the longer the match, the better the guess.
_MATCH_LENGTHS = (6, 3)
_FIRST_DRAFT = 3
_LONGEST_REST = 32
# Searching further back would cost more than a hit saves.
_SEARCHED_TOKENS = 32768


class NgramProposer:
    """Drafts grow while they hit. After each that misses outright, it rests for longer."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._length = _FIRST_DRAFT
        self._rest = self._next_rest = 0

    def propose(self, tokens: Tokens, most: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        tokens = tokens[-_SEARCHED_TOKENS:]
        if (source := _after_last_match(tokens)) is None:
            return []
        # Where the match is near the end, the text is repeating itself.
        period: list[int] = tokens[source : source + min(most, self._length)].tolist()
        return (period * self._length)[: min(most, self._length)]

    def observe(self, accepted: int) -> None:
        self._length = max(_FIRST_DRAFT, 2 * accepted + 1)
        if accepted:
            self._next_rest = 0
        else:
            self._rest = self._next_rest
            self._next_rest = min(_LONGEST_REST, 2 * self._next_rest + 1)


def _after_last_match(tokens: Tokens) -> int | None:
    text, size = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        newest, end = text[-length * size :], len(text) - size
        while (found := text.rfind(newest, 0, end)) >= 0:
            if found % size == 0:
                return found // size + length
            end = found + len(newest) - 1
    return None
