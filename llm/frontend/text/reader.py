"""Reads text that arrives in pieces. A generator that needs more of it yields."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from llm.frontend.syntax.markup import split_at_token
from llm.frontend.text.stop import start_of_partial

T = TypeVar("T")
Waiting = Generator[None, None, T]
Match = regex.Match[str]


class MalformedError(Exception):
    """The text left its format, which a grammar never lets it do."""


@lru_cache(1024)
def compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


class Reader:
    """A pattern must not match what more text could lengthen, or the cuts would matter."""

    def __init__(self, tokens: tuple[str, ...]) -> None:
        self.text = ""
        self._tokens = tokens
        self._last_token = ""

    def add(self, text: str, is_token: bool) -> None:
        self.text += text
        self._last_token = text if is_token else ""

    def peek(self, pattern: str) -> Waiting[Match | None]:
        """Waits until it is certain whether the text begins with the pattern."""
        match = compiled(pattern).match
        while (found := match(self.text, partial=True)) and found.partial:
            yield
        return found

    def accept(self, pattern: str) -> Waiting[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.text = self.text[found.end() :]
        return found

    def expect(self, pattern: str) -> Waiting[Match]:
        if not (found := (yield from self.accept(pattern))):
            raise MalformedError
        return found

    def skip_space(self) -> Waiting[None]:
        self.text = self.text.lstrip()
        while not self.text:
            yield
            self.text = self.text.lstrip()

    def release_line(self, closer: str, release: Callable[[str], None]) -> Waiting[bool]:
        """Hands on the first line. Returns whether it ends with the closer, which it then drops."""
        if not closer or split_at_token(closer, self._tokens)[1]:
            return False
        while "\n" not in self.text:
            cut = start_of_partial(self.text, closer)
            release(self.text[:cut])
            self.text = self.text[cut:]
            yield
        line, _, rest = self.text.partition("\n")
        if is_closed := f"{line}\n".endswith(closer):
            release(f"{line}\n".removesuffix(closer))
            self.text = rest
        return is_closed

    def release_until(self, closer: str, release: Callable[[str], None]) -> Waiting[None]:
        """Hands on the text before the closer as it comes, and drops the closer.

        If the closer holds a control token, the same text in other tokens does not count.
        """
        before, token, after = split_at_token(closer, self._tokens)
        closer = before + token
        while True:
            if not token:
                end = self.text.find(closer)
            elif token == self._last_token and self.text.endswith(closer):
                end = len(self.text) - len(closer)
            else:
                end = -1
            cut = end if end >= 0 else start_of_partial(self.text, closer)
            release(self.text[:cut])
            if end >= 0:
                self.text = self.text[cut + len(closer) :]
                break
            self.text = self.text[cut:]
            yield
        yield from self.expect(regex.escape(after))
