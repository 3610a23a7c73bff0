"""Searches megabytes of text in slices, since a search holds the GIL until it ends."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from os.path import commonprefix
from typing import Self

from llm.frontend.abandonment import stop_if_abandoned

_SLICE_CHARACTERS = 1 << 14


def any_of(words: Iterable[str]) -> str:
    """Returns a regex for the longest of the words that matches.

    It branches as a prefix tree does, so a search takes no longer for thousands of words.
    """
    if not (ordered := sorted(set(words))):
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071 (These are no paths.)
    rests = [word[len(shared) :] for word in ordered]
    groups = groupby(filter(None, rests), key=lambda rest: rest[0])
    branches = "|".join(any_of(group) for _, group in groups)
    optional = "" if rests[0] else "?"
    return re.escape(shared) + (f"(?:{branches}){optional}" if branches else "")


class SlicedPattern:
    """A regex whose matches are never empty, and have at most `longest` characters."""

    def __init__(self, pattern: str, longest: int) -> None:
        self._pattern = re.compile(pattern)
        self._longest = longest

    @classmethod
    def of_words(cls, words: Collection[str]) -> Self:
        return cls(any_of(words), max(map(len, words), default=0))

    def find_all(self, text: str) -> Iterator[re.Match[str]]:
        start = 0
        while start < len(text):
            stop_if_abandoned()
            end = start + _SLICE_CHARACTERS
            for match in self._pattern.finditer(text, start, end + self._longest):
                if match.start() >= end:
                    break
                start = match.end()
                yield match
            start = max(start, end)

    def replace_all(self, text: str, replacement: Callable[[re.Match[str]], str]) -> str:
        """Returns the text itself, not a copy, if nothing matches."""
        result, end = io.StringIO(), 0
        for match in self.find_all(text):
            result.write(text[end : match.start()] + replacement(match))
            end = match.end()
        return result.getvalue() + text[end:] if end else text
