"""One row's tokens, and how far the model has got through them."""

import hashlib

from llm.engine.proposers.ngram import NgramProposer
from llm.step import BLOCK_TOKENS, PENDING, SlotTable, Tokens


class Sequence:
    def __init__(self, rows: SlotTable, row: int) -> None:
        self.row = row
        self._tokens: Tokens = rows.tokens[row]
        self._block_table: Tokens = rows.block_tables[row]
        self.prompt_length = self.length = self.computed = self._longest = 0
        self.logits_from = 0  # The first position whose logits are still needed.
        self.paused = False  # It cannot sample yet, so it sits steps out.
        self.cached_tokens: int | None = None  # Known once the scheduler has admitted it.
        self.drafter = NgramProposer()
        self.draft: list[int] = []  # Guesses at the next tokens, which this step verifies.
        self.blocks: list[int] = []
        self._digests: list[bytes] = []

    def reset(
        self, prompt: Tokens, scores_prompt: bool = False, max_tokens: int = 0, scope: str = ""
    ) -> None:
        """Only sequences of one `scope` share cached blocks."""
        self._first_parent = hashlib.sha256(scope.encode()).digest()
        self._tokens[: len(prompt)] = prompt
        self.prompt_length = self.length = len(prompt)
        self._longest = len(prompt) + max_tokens
        self.computed = 0
        self.logits_from = 0 if scores_prompt else self.length - 1
        self.paused = False
        self.cached_tokens = None
        self._digests.clear()
        self.drafter.reset()

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.computed + 1 == self.length > self.prompt_length

    @property
    def reusable_blocks(self) -> int:
        """How many may come from the prefix cache, which holds no logits."""
        return self.logits_from // BLOCK_TOKENS

    def append(self, token: int) -> None:
        self._tokens[self.length] = token
        self.logits_from = self.length
        self.length += 1

    @property
    def ends_with_next_token(self) -> bool:
        return self.length + 1 >= self._longest

    def write_pending(self) -> None:
        self._tokens[self.length] = PENDING

    def write_draft(self, most: int) -> None:
        """Past the sequence's end, so a draft that is rejected needs no undoing."""
        most = min(most, self._longest - self.length - 1)
        self.draft = self.drafter.propose(self._tokens[: self.length], most) if most > 0 else []
        self._tokens[self.length : self.length + len(self.draft)] = self.draft

    def prompt_and_reply(self) -> tuple[Tokens, Tokens]:
        tokens = self._tokens[: self.length]
        tokens.flags.writeable = False
        return tokens[: self.prompt_length], tokens[self.prompt_length :]

    def add_blocks(self, blocks: list[int]) -> None:
        self._block_table[len(self.blocks) : len(self.blocks) + len(blocks)] = blocks
        self.blocks += blocks

    def digest(self, index: int) -> bytes:
        """Names a full block by every token up to its end. Cryptographic: a hit is a match."""
        while (known := len(self._digests)) <= index:
            parent = self._digests[-1] if known else self._first_parent
            tokens = self._tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]
            self._digests.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._digests[index]
