"""Turns tokens into text, whole characters only."""

import re

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# The first bytes of a character decode to one U+FFFD, or to one for each byte.
_CUT_CHARACTER = re.compile("\ufffd{1,3}\\Z")
# The stream decodes all that is pending for every token. No character takes this many.
_MAX_PENDING = 32


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.reset()

    def reset(self, before: list[int] | None = None) -> None:
        """Some tokenizers drop a text's first space, unless they know the tokens `before` it."""
        # The stream would hold a text that seems cut, and then send all of it.
        while before and self._tokenizer.decode(before).endswith("\ufffd"):
            before = before[:-1]
        self._stream = DecodeStream(before, skip_special_tokens=True)
        self._pending: list[int] = []

    @property
    def is_inside_character(self) -> bool:
        return bool(self._pending) and self._tokenizer.decode(self._pending).endswith("\ufffd")

    def feed(self, token: int) -> str:
        text: str | None = self._stream.step(self._tokenizer, token)
        if text is not None:
            self._pending.clear()
            return text
        self._pending.append(token)
        if len(self._pending) < _MAX_PENDING:
            return ""
        broken: str = self._tokenizer.decode(self._pending)
        self.reset()
        return broken

    def flush(self) -> str:
        """The text still held, without a character that the last token cut."""
        return _CUT_CHARACTER.sub("", self._tokenizer.decode(self._pending))
