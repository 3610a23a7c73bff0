"""Pieces of llguidance's Lark."""

import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from llm.frontend.syntax.markup import escape

ANY_TEXT = "(?s:.*)"


def lexeme(pattern: str) -> str:
    """Writes a regular expression, which may hold any character, as one lexeme."""
    visible = re.sub(r"[\x00-\x1f\x7f]", lambda found: rf"\x{ord(found[0]):02x}", pattern)
    return f"/{regex_to_lark(visible)}/"


def with_tokens(pattern: str, tokens: Mapping[str, int]) -> str:
    """Writes a pattern of markup as its control tokens, with one lexeme between each two."""
    ids = {escape(text): tokens[text] for text in sorted(tokens, key=len, reverse=True)}
    parts = re.split(f"({'|'.join(map(re.escape, ids)) or '(?!)'})", pattern)
    return " ".join(f"<[{ids[each]}]>" if each in ids else lexeme(each) for each in parts if each)


def either(*options: str) -> str:
    return "(" + " | ".join(option or '""' for option in dict.fromkeys(options)) + ")"
