"""One slot's tokens, and how far the model has got through them."""

import hashlib
import sys
import time

from llm.media import Media, SlotMedia
from llm.step import PAGE_TOKENS, PENDING, Adapter, Chunk, SlotTable, Tokens


class Sequence:
    """Past `short_limit` tokens, LongRoPE turns every position by its long factors instead."""

    def __init__(self, slots: SlotTable, slot: int, short_limit: int | None = None) -> None:
        self.slot = slot
        self._tokens: Tokens = slots.tokens[slot]
        self._slots_media = slots.media
        self._adapters = slots.adapters
        self._short_limit = short_limit or sys.maxsize
        self.prompt_length = self.length = self.computed = self._longest = 0
        self.generated = 0  # Its length, less the prompt's.
        self.logits_from = 0  # The first position whose logits are still needed.
        self.paused = False  # It cannot sample yet, so it sits steps out.
        self.cached_tokens: int | None = None  # Known once the scheduler has admitted it.
        self.draft: list[int] = []  # Guesses at the next tokens, which this step verifies.
        self._is_long = False
        self.admitted_at = 0.0
        self.scope = self.tenant = self._adapter_digest = ""
        self.priority = self.arrival = 0
        self.expected_hit: int | None = None  # What the cache held of it when it began to wait.
        self.paced_until = 0  # After an interruption, its steps stay small up to this position.
        self._digests: list[bytes] = []

    def reset(
        self,
        prompt: Tokens,
        scores_prompt: bool = False,
        max_tokens: int = 0,
        scope: str = "",
        adapter: Adapter | None = None,
    ) -> None:
        """Starts a new text. Only sequences of one `scope` and `adapter` share cached pages."""
        self.scope = scope
        self._adapter_digest = adapter.digest if adapter else ""
        self._adapters[self.slot] = adapter.weights.handle if adapter else 0
        self._tokens[: len(prompt)] = prompt
        self.prompt_length = self.length = len(prompt)
        self._longest = len(prompt) + max_tokens
        self.computed = self.generated = 0
        self.logits_from = 0 if scores_prompt else self.length - 1
        self.paused = False
        self.paced_until = 0
        self.cached_tokens = self.expected_hit = None
        self.choose_rope_factors()

    @property
    def media(self) -> SlotMedia | None:
        return self._slots_media.get(self.slot)

    def add_media(self, media: Media) -> None:
        """Gives a new text its images, until `drop_media`."""
        self._slots_media[self.slot] = SlotMedia(media)
        if media.format.filler_id is not None:
            for span in media.spans:
                self._tokens[span.positions] = media.format.filler_id

    def drop_media(self) -> None:
        self._slots_media.pop(self.slot, None)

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
    def is_prefilling(self) -> bool:
        """Some of its prompt is still to be computed, or of its reply after a preemption."""
        return self.computed < self.prompt_length or self.computed + 1 < self.length

    @property
    def is_decoding(self) -> bool:
        return self.computed + 1 == self.length > self.prompt_length

    @property
    def awaits_token(self) -> bool:
        """All its tokens are computed, and the next is being sampled."""
        return self.computed == self.length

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
        self.generated += 1

    def extend(self, tokens: Tokens) -> None:
        self._tokens[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)
        self.generated += len(tokens)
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
        """Names a full page by all tokens and images up to its end. A SHA-256 hit is a match."""
        while (known := len(self._digests)) <= index:
            parent = self._digests[-1] if known else self._first_parent()
            start, end = known * PAGE_TOKENS, (known + 1) * PAGE_TOKENS
            content = self._tokens[start:end].tobytes()
            if media := self.media:
                content += media.digests_from(start, end)
            self._digests.append(hashlib.sha256(parent + content).digest())
        return self._digests[index]

    def _first_parent(self) -> bytes:
        return hashlib.sha256(
            f"{self._is_long}{self._adapter_digest} {self.scope}".encode()
        ).digest()
