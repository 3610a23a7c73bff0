"""Writes the grammar of a whole reply, in llguidance's Lark: its reasoning, answer and calls."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

from llm.frontend.grammar.lark import ANY_TEXT, either, lexeme, with_tokens
from llm.frontend.syntax.formats import CallFormat, ReplySyntax
from llm.frontend.syntax.markup import SPACE, any_of, escape, pattern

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

    It refers to the answer's grammar and to each tool's by name. `tokens` has the ids of the
    syntax's control tokens.
    """

    def __init__(self, syntax: ReplySyntax, tokens: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._tokens = tokens
        self._rules: list[str] = []

    def forms(self, has_answer: bool, forbidden: CallFormat | None) -> list[ReplyForm]:
        """Returns every form of the reply. Free text may open no call in the `forbidden` format."""
        syntax, calls = self._syntax, self._syntax.calls
        from_name = self._calls(calls) if calls else ""
        bodies = self._bodies(from_name, has_answer, forbidden)
        forms = [(*pair, pair[0] != "") for pair in product(self._thoughts(), bodies)]
        if syntax.starts_thinking and calls and calls.triggers:
            starts = [start for start in calls.starts if start.startswith(calls.triggers)]
            forms.append(("", (self._opened(starts, from_name), True), False))
        rules = "\n".join(self._rules)
        return [
            ReplyForm(lark=f"start: {thought} ({body})\n{rules}", thinks=thinks, may_call=may_call)
            for thought, (body, may_call), thinks in forms
        ]

    def _thoughts(self) -> list[str]:
        if not (reasoning := self._syntax.reasoning):
            return [""]
        thought = f"{self._lazy(lexeme(ANY_TEXT + escape(reasoning.closer)))} {lexeme(SPACE)}"
        if self._syntax.starts_thinking:
            return [thought]
        # The parser reads text, so the opener may also be spelt out in other tokens.
        opener = SPACE + escape(reasoning.opener)
        return [f"{either(self._exact(opener), self._lazy(lexeme(opener)))} {thought}", ""]

    def _bodies(
        self, from_name: str, has_answer: bool, forbidden: CallFormat | None
    ) -> list[tuple[str, bool]]:
        """Returns what may follow the reasoning, and whether it may hold calls."""
        syntax, calls = self._syntax, self._syntax.calls
        if not calls:
            return [(self._answer() if has_answer else self._text_without(forbidden), False)]
        opened = (self._opened(calls.starts, from_name), True)
        if syntax.must_call:
            return [opened]
        if not syntax.text_before_calls:
            return [opened, (self._answer(), False)]
        text = self._text(calls)
        triggered = [
            f"{self._lazy(f'{text} {lexeme(pattern(trigger))}')} {self._rests(calls, trigger)}"
            for trigger in calls.triggers
        ]
        free = (" | ".join([text, *(f"{each} {from_name}" for each in triggered)]), bool(triggered))
        return [opened, free] if self._untriggered(calls) else [free]

    def _answer(self) -> str:
        answer = self._syntax.answer
        opener = self._exact(pattern(answer.openers[0]))
        return f"{opener} @{ANSWER} {either(self._exact(escape(answer.closer)), '')}"

    def _opened(self, starts: Iterable[str], from_name: str) -> str:
        options = (self._exact(SPACE + pattern(start)) for start in starts)
        return f"{either(*options)} {from_name}"

    def _rests(self, calls: CallFormat, trigger: str) -> str:
        starts = (start for start in calls.starts if start.startswith(trigger))
        rests = (pattern(start).removeprefix(pattern(trigger)) for start in starts)
        return either(*map(self._exact, rests))

    def _calls(self, calls: CallFormat) -> str:
        """Returns the Lark for the calls, from the first one's name."""
        choices = []
        for index, tool in enumerate(self._syntax.tools):
            heads = (self._exact(escape(tool.name) + pattern(each)) for each in calls.after_name)
            choices.append(f"{either(*heads)} @{arguments_grammar(index)}")
        call = self._rule(" | ".join(choices))
        if not calls.separators:
            return self._rule(f"{call} {self._markup(calls.ends)}")
        # Space after a call must not commit the model to another.
        end = self._markup(calls.ends, SPACE)
        return self._rule(f"{call} ({self._markup(calls.separators)} {call})* {end}")

    def _text(self, calls: CallFormat | None, *others: str) -> str:
        """Names the lexeme for free text, which cannot begin as reasoning or a call does."""
        reasoning = self._syntax.reasoning
        beginnings = list(others)
        # Where each part is a message, no trigger can lie inside reasoning, so it may be text here.
        if reasoning and not reasoning.reopens_turn:
            beginnings.append(escape(reasoning.opener))
        if calls:
            beginnings += (self._call_beginning(each, calls) for each in self._untriggered(calls))
        excluded = lexeme(rf"\s*(?:{'|'.join(beginnings)}){ANY_TEXT}")
        self._rules.append(f"TEXT: {lexeme(ANY_TEXT)}" + (f" & ~{excluded}" if beginnings else ""))
        return "TEXT"

    def _text_without(self, calls: CallFormat | None) -> str:
        if calls and calls.triggers:
            return self._text(calls, ANY_TEXT + any_of(calls.triggers))
        return self._text(calls)

    def _call_beginning(self, start: str, calls: CallFormat) -> str:
        """A start such as `[` may begin an answer too. Then it takes a tool's name to be a call."""
        reasoning, answer = self._syntax.reasoning, self._syntax.answer
        openers = (*answer.openers, reasoning.opener if reasoning else "")
        if re.search(r"\w", start) and not any(each.startswith(start) for each in openers):
            return pattern(
                re.sub(r':\s*"$|(?<==)\w+\.$', "", start)
            )  # Up to where the name is set.
        names = "|".join(escape(tool.name) for tool in self._syntax.tools) or r"\w+"
        return f"{pattern(start)}(?:{names}){any_of(calls.after_name)}"

    def _untriggered(self, calls: CallFormat) -> list[str]:
        return [start for start in calls.starts if not start.startswith(calls.triggers)]

    def _markup(self, options: Iterable[str], after: str = "") -> str:
        return either(*(self._exact(pattern(each) + after) for each in options))

    def _exact(self, expression: str) -> str:
        return with_tokens(expression, self._tokens)

    def _lazy(self, body: str) -> str:
        return self._rule(body, "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
