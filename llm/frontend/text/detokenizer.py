"""Turns tokens into text, whole characters only."""

import codecs
import re
from collections.abc import Callable
from functools import cache

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel
from transformers.convert_slow_tokenizer import bytes_to_unicode

_REPLACEMENT = "\ufffd"
# A SentencePiece vocabulary spells a rare character with one such token for each byte.
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary names its tokens with one of these characters for each byte.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def texts_alone(tokenizer: Tokenizer) -> Callable[[int], str]:
    """Returns a function that decodes one token by itself, and keeps its answers."""
    return cache(lambda token: tokenizer.decode([token]))


class Detokenizer:
    """Decodes a reply token by token. Special tokens are skipped unless they are asked for.

    The tokenizer's own decoder gives U+FFFD for a cut character, a broken one and a real U+FFFD
    alike. So each token is turned into bytes, and those are decoded here.
    """

    def __init__(
        self, tokenizer: Tokenizer, text_alone: Callable[[int], str] | None = None
    ) -> None:
        """The detokenizers of one model share `text_alone`."""
        self._tokenizer = tokenizer
        self._text_alone = text_alone or texts_alone(tokenizer)
        self._is_byte_level = isinstance(tokenizer.decoder, ByteLevel)
        self.reset()

    def reset(self, before: list[int] | None = None, shows_special_tokens: bool = False) -> None:
        """Starts a reply. `before` is the end of the text that it continues, if there is one."""
        self._held = b""  # The start of a character.
        self._shows_special_tokens = shows_special_tokens
        self._previous: list[int] = []  # The last token that was not skipped, if any.
        self._previous_text = ""
        for token in before or ():
            self._bytes_of(token)

    @property
    def is_inside_character(self) -> bool:
        return bool(self._held)

    def feed(self, token: int) -> str:
        """Returns the characters that the token completes, with U+FFFD for a broken one."""
        data = self._held + self._bytes_of(token)
        text, used = codecs.utf_8_decode(data, "replace")
        self._held = data[used:]
        return text

    def _bytes_of(self, token: int) -> bytes:
        text = self._text_alone(token)
        # This decoder only joins bytes, so a token of whole characters reads the same anywhere.
        if self._is_byte_level and text and _REPLACEMENT not in text:
            return text.encode()
        decode = self._tokenizer.decode
        name: str | None = self._tokenizer.id_to_token(token)
        is_special = not text and decode([token], skip_special_tokens=False)
        if name is None or is_special:
            return name.encode() if name and self._shows_special_tokens else b""
        previous, previous_text = self._previous, self._previous_text
        self._previous, self._previous_text = [token], text
        if text != name and (byte := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if _REPLACEMENT in text and _REPLACEMENT not in name:
            return bytes(map(_BYTE_OF.__getitem__, name))
        # Some decoders drop the first token's leading space, so decode it after the previous one.
        in_context: str = decode([*previous, token])
        return in_context[len(previous_text) :].encode()
