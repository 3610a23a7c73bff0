"""Markup is the fixed text around a reply's names and values. This module compares and matches it.

A marker is a part of it such as `<tool_call>` or `[ARGS]`, whether or not it is one token.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

# Markup holds these where the model writes a call's id, its number, or the name of a value's type.
ID, NUMBER, TYPE = "\ue0f0", "\ue0f1", "\ue0f2"
_HOLES = {
    ID: "[A-Za-z0-9_.:/-]{1,64}",
    NUMBER: "[0-9]{1,6}",
    TYPE: "(?:object|array|number|integer|boolean|null)",
}

MARKER = re.compile(r"<[^<>\s\ue0f0-\ue0f2]+>|\[/?[A-Z][A-Z_ ]+\]|◁/?\w+▷")
# Some models spell a tag as a word between two markers, as in `<|close|>think<|sep|>`.
TAG = re.compile(rf"(?:{MARKER.pattern})(?:\w+(?:{MARKER.pattern}))?")
_UNIT = re.compile(rf"{MARKER.pattern}|\w+|\s+|.")
SPACE = r"[ \n]{0,4}"


def escape(text: str) -> str:
    """Quotes text for a regular expression, in the way that Python and llguidance both read."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def pattern(markup: str) -> str:
    """Returns a regular expression for the markup.

    Models stray from their template's layout, so space is loose at the start, at a line break and
    after a marker. At the end it is exact, since a name or a value begins there.
    """
    units = _UNIT.findall(markup)
    parts = []
    for index, unit in enumerate(units):
        follows_marker = index > 0 and MARKER.fullmatch(units[index - 1])
        if not unit.isspace():
            parts += [SPACE if follows_marker else "", _HOLES.get(unit) or escape(unit)]
        elif _is_loose(
            unit, index == 0, bool(follows_marker), "".join(units[index + 1 : index + 2])
        ):
            parts.append(SPACE if re.fullmatch(SPACE, unit) else f"(?:{unit}|{SPACE})")
        else:
            parts.append(unit)
    return "".join(parts)


def _is_loose(space: str, is_first: bool, follows_marker: bool, following: str) -> bool:
    if is_first:  # A word must not run into the name before it.
        return re.match(r"[^\w.:/-]", following) is not None
    return bool(following) and (follows_marker or "\n" in space)


def any_of(markups: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(pattern, markups))})"


def common_prefix(first: str, second: str) -> str:
    """Returns the start that both share, without cutting a marker or a word."""
    split = re.compile(rf"{MARKER.pattern}|\w+|(?s:.)").findall
    return "".join(_shared(split(first), split(second)))


def common_suffix(first: str, second: str) -> str:
    """Returns the end that both share, without cutting a tag or a word."""
    split = re.compile(rf"{TAG.pattern}|\w+|(?s:.)").findall
    return "".join(_shared(split(first)[::-1], split(second)[::-1])[::-1])


def through_first_tag(markup: str) -> str:
    """Cuts the markup after its first tag. Without one, it stays whole."""
    found = TAG.search(markup)
    return markup[: found.end()] if found else markup


def split_at_token(markup: str, tokens: Iterable[str]) -> tuple[str, str, str]:
    """Splits around the first of the tokens that occurs, as `str.partition` does."""
    found = [(markup.index(token), -len(token), token) for token in tokens if token in markup]
    return markup.partition(min(found)[2]) if found else (markup, "", "")


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
