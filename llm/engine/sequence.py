"""One slot's tokens, and how far the model has got through them."""

import hashlib
import sys
import time

from llm.step import PAGE_TOKENS, PENDING, Chunk, SlotTable, Tokens


class Sequence:
    """Past `short_limit` tokens, LongRoPE turns every position by its long factors instead."""

    def __init__(self, slots: SlotTable, slot: int, short_limit: int | None = None) -> None:
        self.slot = slot
        self._tokens: Tokens = slots.tokens[slot]
        self._short_limit = short_limit or sys.maxsize
        self.prompt_length = self.length = self.computed = self._longest = 0
        self.logits_from = 0  # The first position whose logits are still needed.
        self.paused = False  # It cannot sample yet, so it sits steps out.
        self.cached_tokens: int | None = None  # Known once the scheduler has admitted it.
        self.draft: list[int] = []  # Guesses at the next tokens, which this step verifies.
        self._is_long = False
        self.admitted_at = 0.0
        self.scope = self.tenant = ""
        self.priority = self.arrival = 0
        self.expected_hit: int | None = None  # What the cache held of it when it began to wait.
        self.paced_until = 0  # After an interruption, its steps stay small up to this position.
        self._digests: list[bytes] = []

    def reset(
        self, prompt: Tokens, scores_prompt: bool = False, max_tokens: int = 0, scope: str = ""
    ) -> None:
        """Starts a new text. Only sequences of one `scope` share cached pages."""
        self.scope = scope
        self._tokens[: len(prompt)] = prompt
        self.prompt_length = self.length = len(prompt)
        self._longest = len(prompt) + max_tokens
        self.computed = 0
        self.logits_from = 0 if scores_prompt else self.length - 1
        self.paused = False
        self.paced_until = 0
        self.cached_tokens = self.expected_hit = None
        self.choose_rope_factors()

    def choose_rope_factors(self) -> None:
        """Picks the factors for the present length. State computed with the others is void."""
        self._is_long = self.length > self._short_limit
        self._digests.clear()

    @property
    def room_for_rope_factors(self) -> int:
        """How many more tokens its factors can take. Negative once it has outgrown them."""
        return sys.maxsize if self._is_long else self._short_limit - self.length

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    @property
    def longest_draft(self) -> int:
        return min(self._longest - self.length - 1, self.room_for_rope_factors)

    @property
    def tokens_left(self) -> int:
        """How many of its tokens have yet to be computed."""
        return self.length - (self.computed or self.expected_hit or 0)

    @property
    def is_paced(self) -> bool:
        return self.computed < self.paced_until

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.computed + 1 == self.length > self.prompt_length

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from the prefix cache, which holds no logits."""
        return self.logits_from // PAGE_TOKENS

    @property
    def ends_with_next_token(self) -> bool:
        return self.length + 1 >= self._longest

    def note_admission(self) -> None:
        self.admitted_at = time.perf_counter()

    def next_chunk(self, length: int, logits: int, is_prompt: bool) -> Chunk:
        return Chunk(self.slot, self.computed, length, logits, is_prompt, self._is_long)

    def append(self, token: int) -> None:
        self._tokens[self.length] = token
        self.logits_from = self.length
        self.length += 1

    def extend(self, tokens: Tokens) -> None:
        self._tokens[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)
        self.logits_from = self.length - 1

    def write_pending(self) -> None:
        self._tokens[self.length] = PENDING

    def write_draft(self, draft: list[int]) -> None:
        """Writes guesses past the sequence's end, so a draft that is rejected needs no undoing."""
        self.draft = draft
        self._tokens[self.length : self.length + len(draft)] = draft

    def prompt_and_reply(self) -> tuple[Tokens, Tokens]:
        tokens = self.tokens
        tokens.flags.writeable = False
        return tokens[: self.prompt_length], tokens[self.prompt_length :]

    def digest(self, index: int) -> bytes:
        """Names a full page by every token up to its end. It is SHA-256, so a hit is a match."""
        while (known := len(self._digests)) <= index:
            parent = self._digests[-1] if known else self._first_parent()
            tokens = self._tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS]
            self._digests.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._digests[index]

    def _first_parent(self) -> bytes:
        return hashlib.sha256(f"{self._is_long} {self.scope}".encode()).digest()
