"""A model's tokenizer, and the exact bytes of each of its tokens."""

import re
import threading
from collections.abc import Iterable
from functools import cached_property

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from llm.errors import RequestError, first_line


class Vocabulary:
    """A model's tokens. `size` counts its embeddings, which may be more or fewer than those."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self.end_tokens = frozenset(token for token in end_tokens if token < size)
        added = tokenizer.get_added_tokens_decoder().items()
        self.added_tokens: dict[str, int] = {each.content: token for token, each in added}
        self.special_tokens = {each.content: token for token, each in added if each.special}
        # llguidance takes none of these for text, so a grammar must name them.
        self.control_tokens = self.special_tokens | {
            text: token for text, token in self.added_tokens.items() if text[0] + text[-1] == "<>"
        }
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids
        return tokens

    def trie(self) -> LLTokenizer:
        """Returns llguidance's table of token bytes. The first call takes up to a second."""
        with self._trie_lock:
            if self._trie is None:
                size = max(self.size, self.tokenizer.get_vocab_size())
                try:
                    ends = sorted(self.end_tokens) or None
                    self._trie = LLTokenizer(self.tokenizer.to_str(), size, ends)
                except ValueError as error:
                    raise RequestError(
                        "This model's tokenizer supports no tools, structured output or logprobs: "
                        + first_line(error),
                        "model",
                    ) from error
            return self._trie

    def token_bytes(self, token: int) -> bytes:
        return self.trie().decode_bytes([token])

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(
                    f"{param} names token {token}; ids run from 0 to {self.size - 1}.", param
                )
