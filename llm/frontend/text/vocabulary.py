"""A model's tokenizer, and the exact bytes of each of its tokens."""

import hashlib
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from llm.errors import RequestError, first_line, is_panic
from llm.frontend.text.detokenizer import texts_alone
from llm.frontend.text.patterns import SlicedPattern
from llm.frontend.text.pieces import PieceEncoder


@dataclass(frozen=True)
class _SharedTrie:
    """Wraps llguidance's table, to which there can be no weak reference."""

    table: LLTokenizer


# Building a trie holds the GIL for up to a second. So a model that is loaded while others serve,
# as in a reload, takes theirs if it has the same tokens.
_tries: WeakValueDictionary[object, _SharedTrie] = WeakValueDictionary()


class Vocabulary:
    """A model's tokens. `size` counts its embeddings, which may be more or fewer than those."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.pieces = PieceEncoder(tokenizer)
        self.text_alone = texts_alone(tokenizer)
        self.size = size
        self.end_tokens = frozenset(token for token in end_tokens if token < size)
        added = tokenizer.get_added_tokens_decoder().items()
        self.added_tokens: dict[str, int] = {each.content: token for token, each in added}
        self.special_tokens = {each.content: token for token, each in added if each.special}
        # llguidance takes none of these for text, so a grammar must name them.
        self.control_tokens = self.special_tokens | {
            text: token for text, token in self.added_tokens.items() if text[0] + text[-1] == "<>"
        }
        self._trie: _SharedTrie | str | None = None
        self._trie_lock = threading.Lock()
        self._known_bytes: list[bytes | None] = [None] * size

    @cached_property
    def control_pattern(self) -> SlicedPattern:
        return SlicedPattern.of_words(self.control_tokens)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encodes a short text. Use `pieces` for what a user has sent."""
        return self.pieces.encode(text, add_special_tokens=add_special_tokens).tolist()

    def warm_up(self) -> None:
        """Builds the trie before the model serves, where that stalls none of its streams."""
        with suppress(RequestError):  # Only the requests that need the trie are refused.
            self.trie()

    def trie(self) -> LLTokenizer:
        """Returns llguidance's table of token bytes."""
        if self._trie is None:
            with self._trie_lock:
                self._trie = self._trie or self._find_or_build_trie()
        if isinstance(self._trie, str):
            message = "This model's tokenizer supports no tools, structured output or logprobs"
            raise RequestError(f"{message}: {self._trie}", "model")
        return self._trie.table

    def _find_or_build_trie(self) -> _SharedTrie | str:
        """Returns the trie, or the reason why there can be none."""
        source, size = self.tokenizer.to_str(), max(self.size, self.tokenizer.get_vocab_size())
        key = hashlib.sha256(source.encode()).digest(), size, self.end_tokens
        if not (trie := _tries.get(key)):
            try:
                trie = _SharedTrie(LLTokenizer(source, size, sorted(self.end_tokens) or None))
            except BaseException as error:
                if not (isinstance(error, ValueError) or is_panic(error)):
                    raise
                return first_line(error)
            _tries[key] = trie
        return trie

    def token_bytes(self, token: int) -> bytes:
        return self.trie().decode_bytes([token])

    def bytes_of_each(self, tokens: Iterable[int]) -> tuple[bytes, ...]:
        """Keeps each token's bytes, since one step's logprobs ask for those of thousands."""
        known, found = self._known_bytes, []
        for token in tokens:
            if (data := known[token]) is None:
                data = known[token] = self.token_bytes(token)
            found.append(data)
        return tuple(found)

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(
                    f"{param} names token {token}; ids run from 0 to {self.size - 1}.", param
                )


def without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer that shares the model, and takes a control token's text for text."""
    plain = Tokenizer(tokenizer.model)
    plain.normalizer, plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return plain
