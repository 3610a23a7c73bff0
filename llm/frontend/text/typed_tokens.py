"""Keeps a control token that a user has typed as text, on its way through a chat template.

Such a token is put between two private characters before rendering, and tokenized apart after it.
The tokens are those of transformers' `sanitize_control_tokens`, which works on whole texts.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from tokenizers import Tokenizer

from llm.errors import RequestError
from llm.frontend.nesting import json_keys
from llm.frontend.text.patterns import SlicedPattern, any_of
from llm.frontend.text.pieces import PieceEncoder, TokenIds, TooManyTokensError
from llm.frontend.text.vocabulary import without_added_tokens

BEFORE_TYPED, AFTER_TYPED = "\U000f0000", "\U000f0001"
_MOST_BACKSLASHES = 32  # They double each time that a text is escaped.
_LONGEST_MARKS = 4 * (_MOST_BACKSLASHES + len("udb80"))


class TypedTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._encoder = PieceEncoder(tokenizer)
        self._text_encoder = PieceEncoder(without_added_tokens(tokenizer))
        self._newline = self._encoder.encode("\n")
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        token, longest = any_of(added), max(map(len, added), default=0) + _LONGEST_MARKS
        self._in_key = SlicedPattern.of_words([each for each in added if each.strip()])
        self._marked = SlicedPattern(
            f"{BEFORE_TYPED}({token}){AFTER_TYPED}|[{BEFORE_TYPED}{AFTER_TYPED}]", longest
        )
        # A template that prints a list, or ASCII JSON, escapes the marks.
        self._escaped = SlicedPattern(
            rf"(\\{{1,{_MOST_BACKSLASHES}}})(?:U000f0000|udb80\1udc00)"
            rf"({token})\1(?:U000f0001|udb80\1udc01)",
            longest,
        )

    def check_keys(self, value: Any, param: str) -> None:
        """Refuses control tokens in JSON keys, since only those in values are marked."""
        for key in json_keys(value, param):
            for token in self._in_key.find_all(key):
                raise RequestError(f"A JSON key holds the control token {token[0]}.", param)

    def encode(self, rendered: str, most: int | None, param: str) -> TokenIds:
        """Tokenizes what a template has made of `marked` values."""
        if "\\U000f0000" in rendered or "\\udb80" in rendered:
            rendered = self._escaped.replace_all(
                rendered, lambda match: BEFORE_TYPED + match[2] + AFTER_TYPED
            )
        spelling = cache(partial(self._spelling, param=param))
        parts = self._parts(rendered)
        text, typed = next(parts)
        tokens = self._encoder.encode(text, most)
        for text, next_typed in parts:
            if most is not None and len(tokens) > most:
                raise TooManyTokensError
            if typed:
                tokens += spelling(typed)
            if text:
                room = None if most is None else most - len(tokens)
                tokens += self._following(self._encoder, text, room)
            typed = next_typed
        return tokens

    def _parts(self, rendered: str) -> Iterator[tuple[str, str | None]]:
        """Yields each text between marks, with the typed token after it.

        A lone mark is dropped, but still parts the text, so that no control token forms across it.
        """
        end = 0
        for match in self._marked.find_all(rendered):
            yield rendered[end : match.start()], match[1]
            end = match.end()
        yield rendered[end:], None

    def _spelling(self, typed: str, param: str) -> TokenIds:
        tokens = self._following(self._text_encoder, typed, None)
        if self._tokenizer.token_to_id(typed) in tokens:
            raise RequestError(
                f"This tokenizer cannot keep the control token {typed} as text.", param
            )
        return tokens

    def _following(self, encoder: PieceEncoder, text: str, most: int | None) -> TokenIds:
        """Encodes after a line break, so that SentencePiece puts no space before the text."""
        newline = len(self._newline)
        tokens = encoder.encode(text, None if most is None else most + newline, lead="\n")
        if tokens[:newline] == self._newline:
            del tokens[:newline]
            return tokens
        del tokens
        return encoder.encode(text, most)


def marked(value: Any, control: SlicedPattern) -> Any:
    """Marks the control tokens in all the strings of a JSON value, but for its keys."""
    if isinstance(value, str):
        # A user's own marks go first, or they could hide a token.
        plain = value.replace(BEFORE_TYPED, "").replace(AFTER_TYPED, "")
        return control.replace_all(plain, lambda match: BEFORE_TYPED + match[0] + AFTER_TYPED)
    if isinstance(value, dict):
        return {key: marked(each, control) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [marked(each, control) for each in value]
    return value
