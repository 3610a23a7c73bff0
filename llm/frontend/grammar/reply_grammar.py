"""Writes the grammar of a whole reply, in llguidance's Lark: its reasoning, answer and calls."""

import json
import re
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from llguidance import regex_to_lark

from llm.frontend.text.formats import SPACE_BEFORE_THOUGHT, ReplySyntax, ToolFormat

ANSWER = "answer"


class ReplyForm(NamedTuple):
    """One form that a reply may take.

    Each gets its own matcher, because one lexer cannot follow two forms that begin alike.
    """

    lark: str
    thinks: bool
    may_call: bool


def arguments_grammar(index: int) -> str:
    return f"arguments_{index}"


class ReplyGrammar:
    """Writes a reply's Lark, which must agree with `ReplyParser`.

    It refers to the answer's grammar and to each tool's by name.
    """

    def __init__(self, syntax: ReplySyntax, added_tokens: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._added_tokens = added_tokens
        self._rules = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/"]

    def forms(self, has_answer: bool, forbidden: ToolFormat | None) -> list[ReplyForm]:
        """Returns every form of the reply. Free text may open no call in the `forbidden` format."""
        thoughts, bodies = self._thoughts(), self._bodies(has_answer, forbidden)
        rules = "\n".join(self._rules)  # Writing the thoughts and bodies has added to them.
        return [
            ReplyForm(
                lark=f"start: {thought} ({body})\n{rules}", thinks=bool(thought), may_call=may_call
            )
            for thought, (body, may_call) in product(thoughts, bodies)
        ]

    def _thoughts(self) -> list[str]:
        if not (reasoning := self._syntax.reasoning):
            return [""]
        thought = f"{self._text_until(reasoning.closer)} SPACE?"
        if self._syntax.starts_thinking:
            return [thought]
        return [f"{self._after(SPACE_BEFORE_THOUGHT, reasoning.opener)} {thought}", ""]

    def _bodies(self, has_answer: bool, forbidden: ToolFormat | None) -> list[tuple[str, bool]]:
        syntax = self._syntax
        answer = f"@{ANSWER}" if has_answer else self._text_without(forbidden or syntax.calls)
        if not syntax.calls:
            return [(answer, False)]
        calls = self._calls(syntax.calls)
        if syntax.text_before_calls:
            return [(f"TEXT? | {self._text_until(syntax.calls.opener)} {calls}", True)]
        opened = (f"{self._opener(syntax.calls)} {calls}", True)
        return [opened] if syntax.must_call else [opened, (answer, False)]

    def _opener(self, calls: ToolFormat) -> str:
        if calls.opener:
            return self._marker(calls.opener)
        preamble = self._added_tokens.get(calls.preamble)
        return "" if preamble is None else f"<[{preamble}]>?"

    def _calls(self, calls: ToolFormat) -> str:
        """Returns the Lark for all that follows the calls' opener."""
        choices = " | ".join(
            f"{self._literal(calls.head(name))} @{arguments_grammar(index)}"
            for index, name in enumerate(self._syntax.tool_names)
        )
        call = self._rule(f"({choices}) {self._literal(calls.after_arguments)}")
        space = "SPACE?" if calls.opener else ""
        more = "" if calls.separator is None else f"({self._literal(calls.separator)} {call})*"
        return f"{space} {self._literal(calls.start)} {call} {more} {self._literal(calls.end)}"

    def _text_without(self, calls: ToolFormat | None) -> str:
        if not calls:
            return "TEXT?"
        opening = f"(?s:.*){_pattern(calls.opener)}" if calls.opener else r'\s*\{\s*"name"'
        self._rules.append(f"PROSE: TEXT & ~/{opening}(?s:.*)/")
        return "PROSE?"

    def _text_until(self, marker: str) -> str:
        return self._after("(?s:.*)", marker)

    def _after(self, pattern: str, marker: str) -> str:
        """Matches the pattern and then the marker, as its token or spelt out in other tokens.

        The parser reads text, so it cannot tell the two apart.
        """
        spelt = self._rule(f"/{pattern}{_pattern(marker)}/", "[lazy]")
        token = self._added_tokens.get(marker)
        return spelt if token is None else f"({spelt} | (/{pattern}/)? <[{token}]>)"

    def _marker(self, marker: str) -> str:
        token = self._added_tokens.get(marker)
        return self._rule(json.dumps(marker), "[lazy]") if token is None else f"<[{token}]>"

    def _literal(self, text: str) -> str:
        """Quotes text, split where JSON's lexemes end, since the lexer cannot backtrack."""
        parts = re.findall(r'</?\w+>|\[[A-Z_]+\]|"[^"]*"|[\w.:/-]{2,}|(?s:.)', text)
        tokens = self._added_tokens
        return " ".join(
            f"<[{tokens[part]}]>" if part in tokens and part.strip() else json.dumps(part)
            for part in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _pattern(text: str) -> str:
    return regex_to_lark(re.escape(text))
