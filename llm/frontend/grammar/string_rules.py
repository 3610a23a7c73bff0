"""What a schema demands of a string, as lexemes, for strings that are not written as JSON."""

import json
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from llm.frontend.grammar.conjuncts import counts
from llm.frontend.grammar.lark import ANY_TEXT, lexeme
from llm.frontend.grammar.schema_loosening import REGEX_TOKEN
from llm.frontend.grammar.schema_tree import Json, UnenforceableError
from llm.frontend.syntax.markup import escape

_MAX_ANCHOR_DEPTH = 4
# llguidance pays for each character that a length counts, in text that ends at a closer.
_MAX_COUNTED_CHARACTERS = 1024
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORTENED = (
    (f"(?:{_GROUP}:){{{before}}}" if before else ":")
    + (f":(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" if before < 7 else ":")
    for before in range(8)
)
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
# Each admits the usual spellings of its format, and nothing invalid.
_FORMATS = {
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *_SHORTENED]),
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})*",
    "duration": f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:(?:[a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


class StringRule(NamedTuple):
    options: tuple[str, ...] | None = None  # If they are given, nothing else counts.
    patterns: tuple[str, ...] = ()  # Lexemes, each of which the whole string must match.
    fewest: int = 0
    most: int | None = None
    excluded: tuple[str, ...] = ()
    is_strict: bool = False

    def raw(self, text: str) -> str:
        """Narrows `text`, a lexeme for characters that stand as they are."""
        if self.options is not None:
            return f"{text} & {_one_of(self.options)}"
        is_bounded = self.fewest or self.most is not None
        lengths = [lexeme(f"(?s:.){self._repeat}")] if is_bounded else []
        excluded = [f"~{_one_of(self.excluded)}"] if self.excluded else []
        return " & ".join([text, *lengths, *self.patterns, *excluded])

    def escaped(self, quote: str, escapes: str) -> str:
        """Returns the lexeme for the string in quotes. With a pattern, it can have no escapes."""
        plain = rf"[^\\{quote}]"
        if self.options is not None:
            return _one_of(_spellings(self.options, quote))
        if self.patterns:
            return f"/{quote}/ ({self.raw(lexeme(plain + '*'))}) /{quote}/"
        string = lexeme(f"{quote}(?:{plain}|{escapes}){self._repeat}{quote}")
        return (
            f"{string} & ~{_one_of(_spellings(self.excluded, quote))}" if self.excluded else string
        )

    @property
    def _repeat(self) -> str:
        return f"{{{self.fewest},{'' if self.most is None else self.most}}}"


def string_rule(
    conjuncts: list[Json], values: list[Any] | None, is_strict: bool
) -> StringRule | None:
    """`values` are those that the conjuncts list, if they do. Returns None if no string fits."""
    fewest = max(counts(conjuncts, "minLength"), default=0)
    most = min(counts(conjuncts, "maxLength"), default=None)
    if values is not None:
        options = tuple(value for value in values if isinstance(value, str))
        return StringRule(options) if options else None
    patterns = []
    for each in conjuncts:
        if isinstance(pattern := each.get("pattern"), str):
            patterns.append(_search_lexeme(pattern))
        if is_strict and "format" in each:  # The table may refuse a rare but valid spelling.
            known = _FORMATS.get(each["format"])
            patterns.append(known and lexeme(known))
    if is_strict and None in patterns:
        raise UnenforceableError(
            "this model's calls are not JSON, and a pattern or format needs it"
        )
    if most is not None and fewest > most:
        return None
    if not is_strict and max(fewest, most or 0) > _MAX_COUNTED_CHARACTERS:
        fewest, most = min(fewest, _MAX_COUNTED_CHARACTERS), None
    return StringRule(
        patterns=tuple(filter(None, patterns)), fewest=fewest, most=most, is_strict=is_strict
    )


@lru_cache(256)
def _search_lexeme(pattern: str) -> str | None:
    """Returns the lexeme for strings in which a schema's pattern is found, if there is one."""
    units = REGEX_TOKEN.findall(pattern)
    whole = _searching(units, ANY_TEXT, ANY_TEXT, _MAX_ANCHOR_DEPTH)
    if whole is None:
        return None
    written = f"/{regex_to_lark(whole, use_ascii='dw')}/"
    return None if LLMatcher.validate_grammar(f"start: {written}") else written


def _searching(units: list[str], before: str, after: str, depth: int) -> str | None:
    """Puts `before` and `after` around each branch, where it has no anchor. Lark has none."""
    whole = []
    for branch in _branches(units):
        start, end = before, after
        if branch[:1] == ["^"]:
            start, branch = "", branch[1:]
        if branch[-1:] == ["$"]:
            end, branch = "", branch[:-1]
        if "^" not in branch and "$" not in branch:
            whole.append(f"{start}(?:{''.join(branch)}){end}")
            continue
        is_group = branch[0] == "(" and branch[-1] == ")" and min(_depths(branch)[:-1]) > 0
        inner = branch[3:-1] if branch[1:3] == ["?", ":"] else branch[1:-1]
        if not (is_group and depth and (nested := _searching(inner, start, end, depth - 1))):
            return None
        whole.append(nested)
    return "|".join(whole)


def _branches(units: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for unit, depth in zip(units, _depths(units), strict=True):
        if unit == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(unit)
    return branches


def _depths(units: list[str]) -> list[int]:
    """Returns how many groups are open after each unit."""
    return list(accumulate(unit.startswith("(") - (unit == ")") for unit in units))


def _spellings(texts: tuple[str, ...], quote: str) -> tuple[str, ...]:
    """Returns the texts in quotes, as JSON and Python write them and with the fewest escapes."""
    spellings = []
    for text in texts:
        fewest = text.replace("\\", r"\\").replace(quote, f"\\{quote}")
        spellings += [f"{quote}{fewest}{quote}", repr(text), json.dumps(text, ensure_ascii=False)]
    return tuple(each for each in dict.fromkeys(spellings) if each[0] == quote)


def _one_of(texts: tuple[str, ...]) -> str:
    return lexeme("|".join(f"(?:{escape(text)})" for text in texts))
