"""Guesses a reply's next tokens: those that followed the last time its newest few appeared."""

from collections import defaultdict

from llm.engine.proposers.base import Draws, StepOutcome
from llm.engine.sequence import Sequence
from llm.step import Tokens

# Longest first: the longer the match, the better the guess.
MATCH_LENGTHS = (6, 3)
_FIRST_DRAFT = 3
_LONGEST_REST = 32
# Searching further back would cost more than a hit saves.
_SEARCHED_TOKENS = 32768


class NgramProposer:
    """Looks for a match of each of these lengths in turn."""

    def __init__(self, match_lengths: tuple[int, ...] = MATCH_LENGTHS) -> None:
        self._drafters: defaultdict[int, NgramDrafter]
        self._drafters = defaultdict(lambda: NgramDrafter(match_lengths))
        self._drafted: set[int] = set()

    def begin(self, sequence: Sequence, draws: Draws) -> None:
        pass

    def propose(self, sequences: list[Sequence], room: int) -> None:
        for sequence in sequences:
            if sequence.draft or (most := min(room, sequence.longest_draft)) <= 0:
                continue
            if draft := self._drafters[sequence.slot].propose(sequence.tokens, most):
                sequence.write_draft(draft)
                self._drafted.add(sequence.slot)
                room -= len(draft)

    def observe(self, outcome: StepOutcome) -> None:
        if not self._drafted:
            return
        for chunk in outcome.chunks:
            if chunk.slot in self._drafted and chunk.length > 1:
                self._drafters[chunk.slot].observe(outcome.accepted.get(chunk.slot, 0))
        self._drafted.clear()

    def end(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence.slot, None)
        self._drafted.discard(sequence.slot)


class NgramDrafter:
    """One sequence's drafts. They grow while they hit, and rest for longer after each miss."""

    def __init__(self, match_lengths: tuple[int, ...] = MATCH_LENGTHS) -> None:
        self._match_lengths = match_lengths
        self._length = _FIRST_DRAFT
        self._rest = self._next_rest = 0

    def propose(self, tokens: Tokens, most: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        tokens = tokens[-_SEARCHED_TOKENS:]
        if (source := _after_last_match(tokens, self._match_lengths)) is None:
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


def _after_last_match(tokens: Tokens, lengths: tuple[int, ...]) -> int | None:
    text, size = tokens.tobytes(), tokens.itemsize
    for length in lengths:
        newest, end = text[-length * size :], len(text) - size
        while (found := text.rfind(newest, 0, end)) >= 0:
            if found % size == 0:
                return found // size + length
            end = found + len(newest) - 1
    return None
