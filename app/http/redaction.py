"""Takes a client's values out of an error's message, so that the log may have it.

Nothing says which part of a message was quoted from the request. So a part stays only if it is
known to be ours: a string literal of the program, msgspec's wording, a number or the field's name.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType

LEFT_OUT = "[...]"
_MAX_CHARACTERS = 600
# A shorter literal, such as " and ", would also be found inside the client's text.
_MIN_PHRASE = 8
_TYPES = r"`(?:int|float|str|bool|null|array|object| \| )+`"
_MSGSPEC_PHRASE = re.compile(
    rf"Expected {_TYPES}(?:, got {_TYPES}|(?: of length)? [<>]=? -?\d{{1,20}}(?:\.\d{{1,3}})?)?"
    "|Object missing required field|Invalid enum value"
)
_NUMBER = re.compile(r"[0-9]{0,9}")


def redacted(message: str, param: str | None) -> str:
    """Returns the message with `LEFT_OUT` in place of each part that may be the client's."""
    message = message[:_MAX_CHARACTERS]
    parts, gap_start, position = [], 0, 0
    while position < len(message):
        if phrase := _phrase_at(message, position):
            parts += [_redacted_gap(message[gap_start:position], param), phrase]
            gap_start = position = position + len(phrase)
        else:
            position += 1
    return "".join([*parts, _redacted_gap(message[gap_start:], param)])


def _redacted_gap(gap: str, param: str | None) -> str:
    value = gap.strip(" .,:`")
    return gap if value == param or _NUMBER.fullmatch(value) else gap.replace(value, LEFT_OUT)


def _phrase_at(message: str, position: int) -> str | None:
    if found := _MSGSPEC_PHRASE.match(message, position):
        return found[0]
    candidates = _phrases().get(message[position : position + _MIN_PHRASE], ())
    return max((c for c in candidates if message.startswith(c, position)), key=len, default=None)


@cache
def _phrases() -> dict[str, set[str]]:
    """The phrases in our loaded modules, by their first characters."""
    phrases = defaultdict(set)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("app", "pool", "llm"):
            for value in list(vars(module).values()):
                for literal in _literals(value, name):
                    if len(literal) >= _MIN_PHRASE and " " in literal:
                        phrases[literal[:_MIN_PHRASE]].add(literal)
    return phrases


def _literals(value: object, module: str) -> Iterator[str]:
    """Yields the strings in a constant, or in a function or class that `module` defines."""
    inner: list[object] = []
    match value:
        case str():
            yield value
        case CodeType():
            inner = list(value.co_consts)
        case FunctionType() if value.__module__ == module:
            inner = [value.__code__, getattr(value, "__wrapped__", None)]
        case classmethod() | staticmethod():
            inner = [value.__func__]
        case type() if value.__module__ == module:
            inner = list(vars(value).values())
    for each in inner:
        yield from _literals(each, module)
