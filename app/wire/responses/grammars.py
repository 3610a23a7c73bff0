"""Translates a custom tool's grammar into the `pattern` of a JSON string.

The model writes the tool's input as a string argument, and only a regular expression can constrain
a string. A Lark grammar without recursion is one: each name is replaced by its definition.
"""

import json
import re
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

# For all of a request's grammars: their own text, and each of their rules once expanded.
MAX_GRAMMAR_CHARACTERS = 256 << 10

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"""
    (?P<skipped> [ \t\r]+ | (?://|\#).* )
    | (?P<newline> \n )
    | (?P<head> [?!]{{0,2}} [A-Za-z_]\w* (?:\.-?\d+)? [ \t]* : | %ignore\b )
    | (?P<imports> %import [ \t]+ common\b [\w \t.,()>-]* )
    | (?P<range> {_STRING} [ \t]* \.\. [ \t]* {_STRING} )
    | (?P<string> {_STRING} i? )
    | (?P<regex> /(?:[^/\\]|\\.)+/ [imsux]* )
    | (?P<name> [A-Za-z_]\w* )
    | (?P<alias> -> [ \t]* \w+ )
    | (?P<repeat> ~ [ \t]* \d+ (?: [ \t]* \.\. [ \t]* \d+ )? | \{{ (?: \d+,?\d* | ,\d+ ) \}} )
    | (?P<operator> [][()|?*+] )
    | (?P<unknown> .{{1,40}} )
    """,
    re.VERBOSE | re.ASCII,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_IGNORED = "%ignore"

_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
# The terminals of Lark's `common` library.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": _STRING,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


class GrammarError(Exception):
    """Says why a grammar has no pattern."""


class _Piece(NamedTuple):
    """A part of a definition. A name is still to be replaced; the others are regex already."""

    kind: Literal["name", "terminal", "operator"]
    text: str


class GrammarTranslator:
    """Translates the grammars of one request, which share one limit."""

    def __init__(self) -> None:
        self._room = MAX_GRAMMAR_CHARACTERS

    def pattern(self, syntax: Literal["lark", "regex"], definition: str) -> str:
        """Returns a pattern that the whole input must match."""
        self._spend(len(definition))
        if syntax == "regex":
            return f"^{_group(definition)}$"
        return f"^{self._expand(_definitions(definition))}$"

    def _expand(self, definitions: dict[str, list[_Piece]]) -> str:
        uses = {
            name: [piece.text for piece in pieces if piece.kind == "name"]
            for name, pieces in definitions.items()
        }
        try:
            order = list(TopologicalSorter({"start": []} | uses).static_order())
        except CycleError as error:
            raise GrammarError(f"{error.args[1][0][:60]} is recursive") from None
        expanded: dict[str, str] = {}
        for name in order:
            if name not in definitions:
                raise GrammarError(f"{name[:60]} is not defined")
            parts = [expanded[p.text] if p.kind == "name" else p.text for p in definitions[name]]
            self._spend(sum(map(len, parts)))
            expanded[name] = _group("".join(parts))
        return expanded["start"]

    def _spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise GrammarError(f"grammars may expand to {MAX_GRAMMAR_CHARACTERS} characters")


def _definitions(lark: str) -> dict[str, list[_Piece]]:
    """Reads each rule and terminal. What `%ignore` lists is one more definition."""
    definitions: dict[str, list[_Piece]] = {}
    pieces: list[_Piece] | None = None
    starts_line = True
    for token in _TOKEN.finditer(lark):
        kind, text = token.lastgroup, token[0]
        if kind in ("skipped", "newline", "alias"):
            starts_line = starts_line or kind == "newline"
            continue
        if kind == "imports":
            pieces = None
            definitions |= _imported(text)
        elif kind == "head" and starts_line:
            name = re.split(r"[.:\s]", text.lstrip("?!"))[0]
            if name in definitions and name != _IGNORED:
                raise GrammarError(f"{name[:60]} is defined twice")
            if pieces := definitions.setdefault(name, []):
                pieces.append(_Piece("operator", "|"))
        elif pieces is None or kind in ("head", "unknown"):
            raise GrammarError(f"{text[:40]!r} is not supported there")
        else:
            pieces.append(_piece(kind, text))
        starts_line = False
    return _with_ignored(definitions) if _IGNORED in definitions else definitions


def _imported(statement: str) -> dict[str, list[_Piece]]:
    imported = {}
    for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", statement.partition("common")[2]):
        if name not in _COMMON:
            raise GrammarError(f"common.{name[:60]} is not known")
        imported[alias or name] = [_Piece("terminal", _COMMON[name])]
    return imported


def _piece(kind: str | None, text: str) -> _Piece:
    match kind:
        case "name":
            return _Piece("name", text)
        case "string":
            flags = "i" if text.endswith("i") else ""
            return _Piece("terminal", f"(?{flags}:{_literal(text.removesuffix('i'))})")
        case "range":
            first, last = map(_literal, re.findall(_STRING, text))
            return _Piece("terminal", f"[{first}-{last}]")
        case "regex":
            body, _, flags = text[1:].rpartition("/")
            return _Piece("terminal", _group(body, flags))
        case "repeat":
            bounds = re.sub(r"[~{}\s]", "", text).replace("..", ",")
            return _Piece("operator", f"{{0{bounds}}}" if bounds[0] == "," else f"{{{bounds}}}")
    return _Piece("operator", _OPERATORS.get(text, text))


def _with_ignored(definitions: dict[str, list[_Piece]]) -> dict[str, list[_Piece]]:
    """Allows the ignored text before each terminal of a rule, and at the very end."""
    skipped = [_Piece("name", _IGNORED), _Piece("operator", "*")]
    opening, closing = _Piece("operator", "(?:"), _Piece("operator", ")")
    spaced: dict[str, list[_Piece]] = {}
    for name, pieces in definitions.items():
        is_rule = name.islower() and name != _IGNORED
        spaced[name] = []
        for piece in pieces:
            is_terminal = piece.text.isupper() if piece.kind == "name" else piece.kind == "terminal"
            spaced[name] += (
                [opening, *skipped, piece, closing] if is_rule and is_terminal else [piece]
            )
        if name == "start":
            spaced[name] = [opening, *spaced[name], closing, *skipped]
    return spaced


def _literal(quoted: str) -> str:
    """Returns the regex for a Lark string, whose escapes are JSON's and `\\xNN`."""
    as_json = re.sub(r"\\x|(\\.)", lambda escape: escape[1] or r"\u00", quoted)
    try:
        text: str = json.loads(as_json, strict=False)
        text.encode()  # Half of a surrogate pair is no text.
    except ValueError:
        raise GrammarError(f"the string {quoted[:40]} has a bad escape") from None
    return re.sub(r"[][\\.+*?(){}|^$-]", r"\\\g<0>", text)


def _group(regex: str, flags: str = "") -> str:
    """Wraps a regex in a group, after checking that it cannot close that group itself."""
    depth = 0
    for token in re.findall(r"(?s)\\.|\[\^?\]?(?:[^]\\]|\\.?)*\]?|[()]", regex):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if depth < 0:
            break
    if depth:
        raise GrammarError("its brackets do not match")
    return f"(?{flags}:{regex})"
