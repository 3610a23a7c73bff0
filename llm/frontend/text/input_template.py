"""The special tokens that a tokenizer puts around one text, or around a pair of texts."""

from dataclasses import dataclass
from typing import Self

from tokenizers import Tokenizer


@dataclass(frozen=True)
class InputTemplate:
    parts: tuple[list[int], list[int], list[int]]  # Before the texts, between them, and after.
    # How many of those before the second text have the first text's type. None if all tokens have.
    first_type_tokens: int | None

    @classmethod
    def of(cls, tokenizer: Tokenizer, is_pair: bool) -> Self:
        probe = tokenizer.encode("a", "a" if is_pair else None)
        texts = [at for at, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        added = [at for at, is_special in enumerate(probe.special_tokens_mask) if is_special]
        parts = (
            [probe.ids[at] for at in added if at < texts[0]],
            [probe.ids[at] for at in added if texts[0] < at < texts[-1]],
            [probe.ids[at] for at in added if texts[-1] < at],
        )
        first_type = sum(at < texts[-1] and not probe.type_ids[at] for at in added)
        return cls(parts, first_type if probe.type_ids[texts[-1]] else None)

    @property
    def tokens(self) -> list[int]:
        return [token for part in self.parts for token in part]

    def second_start(self, first_length: int) -> int | None:
        """Where the tokens of type 1 start, if the first text has this many tokens."""
        return None if self.first_type_tokens is None else self.first_type_tokens + first_length
