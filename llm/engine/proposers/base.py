"""What the scheduler and the engine ask of a proposer."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from llm.engine.sequence import Sequence
from llm.step import Chunk

# The random number with which a sequence's token at a position is sampled.
Draws = Callable[[int], float]


class StepOutcome(NamedTuple):
    """A step of the served model, once its tokens are sampled."""

    chunks: list[Chunk]
    accepted: dict[int, int]  # By slot, how many drafted tokens were right. None were if missing.
    seconds: float


class Proposer(Protocol):
    def begin(self, sequence: Sequence, draws: Draws) -> None: ...

    def propose(self, sequences: list[Sequence], room: int) -> None:
        """Writes drafts, `room` tokens in all at most, for sequences that have none yet."""

    def observe(self, outcome: StepOutcome) -> None:
        """Follows every step, whether it had drafts or not."""

    def end(self, sequence: Sequence) -> None: ...


def propose_drafts(proposers: Iterable[Proposer], sequences: list[Sequence], room: int) -> None:
    """Gives each of a step's sequences the draft of the first proposer that has a guess."""
    for sequence in sequences:
        sequence.draft = []
    for proposer in proposers:
        if (left := room - sum(len(sequence.draft) for sequence in sequences)) > 0:
            proposer.propose(sequences, left)
