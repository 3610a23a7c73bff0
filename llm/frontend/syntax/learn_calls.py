"""Learns how a template writes calls, by finding the probes' names and values in its output."""

import json
import re
from dataclasses import replace
from typing import Any

from llm.frontend.events import CallArguments, CallStart
from llm.frontend.request import Message
from llm.frontend.syntax.formats import CallFormat, ParameterFormat, ReasoningFormat, ReplySyntax
from llm.frontend.syntax.learn_text import without_thought
from llm.frontend.syntax.markup import (
    ID,
    MARKER,
    NUMBER,
    TYPE,
    common_prefix,
    common_suffix,
)
from llm.frontend.syntax.probes import (
    KINDS,
    LIST_KEY,
    NAMES,
    NUMBER_KEY,
    OTHER_KEY,
    STRING_KEY,
    TEXT,
    TOOLS,
    VALUE,
    Prober,
    calling,
)
from llm.frontend.text.reply_parser import ReplyParser

_FIRST, _SECOND = "73501", "73502"
_ONE = {NUMBER_KEY: int(_FIRST)}
_JSON = rf'\{{\s*"{NUMBER_KEY}"\s*:\s*"?{_FIRST}"?\s*\}}'
_AWKWARD = f'{VALUE}, <&\n"{VALUE}'
_CHECKS: tuple[dict[str, Any], ...] = (
    {STRING_KEY: _AWKWARD, **_ONE, LIST_KEY: {STRING_KEY: VALUE}},
    {},
)


class _UnlearnableError(Exception):
    """The template's output lacks a probe's words, or has them in an order that we cannot read."""


def learn_calls(prober: Prober, reasoning: ReasoningFormat | None) -> CallFormat | None:
    """Returns a format only if the parser then reads the template's own calls correctly."""
    learner = _Learner(prober, reasoning)
    try:
        calls = learner.call_format()
    except _UnlearnableError:
        return None
    return calls if learner.parses_with(calls) else None


class _Learner:
    def __init__(self, prober: Prober, reasoning: ReasoningFormat | None) -> None:
        self._prober = prober
        self._reasoning = reasoning
        self._answer = prober.reply(Message("assistant", TEXT))

    def call_format(self) -> CallFormat:
        start, rest = _around(self._reply(_ONE), NAMES[0])
        if f"'{NUMBER_KEY}': {_FIRST}" in rest:  # The template prints what should be JSON text.
            raise _UnlearnableError
        parameters, pair = None, self._reply(_ONE, _ONE)
        if re.search(_JSON, rest):
            after_name, end = _around(rest, _JSON)
            afters = [end, *re.split(_JSON, pair)[1:]]
        else:
            after_name, parameters = self._parameters()
            closer = parameters.value_quote + parameters.after_value
            afters = [_around(rest, _FIRST)[1], *pair.split(_FIRST)[1:]]
            afters = [each.removeprefix(closer) for each in afters]
            for empty in filter(None, [self._reply({}), self._reply({}, {})]):
                afters.append(empty.partition(NAMES[0])[2].removeprefix(after_name))
        # What follows a call's arguments leads either to the second name or to the reply's end.
        separators = [each.partition(NAMES[1])[0] for each in afters if NAMES[1] in each]
        ends = [each.rstrip() for each in afters if NAMES[1] not in each]
        starts = _with_holes([each.lstrip() for each in (start, *self._starts_after_text())])
        example = self._reply({STRING_KEY: VALUE}).strip()
        for probed, shown in (NAMES[0], "tool_name"), (STRING_KEY, "key"), (VALUE, "value"):
            example = example.replace(probed, shown)
        return CallFormat(
            starts=starts,
            triggers=tuple(dict.fromkeys(filter(None, map(self._trigger, starts)))),
            after_name=_with_holes([after_name]),
            separators=_with_holes(separators),
            ends=_with_holes(ends),
            parameters=parameters,
            example=example,
        )

    def parses_with(self, calls: CallFormat) -> bool:
        """Templates write JSON and Python carelessly, so there only the names must be right."""
        is_raw = calls.parameters and calls.parameters.string_closers
        checks = _CHECKS if is_raw else (_ONE, {})
        for count in (1, 2) if calls.separators else (1,):
            names, arguments = _parsed(self._reply(*checks[:count]), calls)
            if names != NAMES[:count] or (is_raw and arguments != _as_json(checks[:count])):
                return False
        return True

    def _reply(self, *arguments: dict[str, Any]) -> str:
        """Returns the calls as a model writes them, without the end that every turn has."""
        reply = without_thought(self._prober.reply(calling(*arguments)), self._reasoning)
        reply = reply.removesuffix(common_suffix(reply, self._answer.partition(TEXT)[2]))
        end = self._prober.renderer.eos_token
        before, name, after = reply.rpartition(NAMES[len(arguments) - 1])
        return before + name + (after.partition(end)[0] if end else after)

    def _parameters(self) -> tuple[str, ParameterFormat]:
        """Returns the markup after a name, and the format of the parameters that follow it."""
        two = self._reply(_ONE | {OTHER_KEY: int(_SECOND)})
        _, opening, to_value, between, _, after = _around(
            two, NAMES[0], NUMBER_KEY, _FIRST, OTHER_KEY, _SECOND
        )
        _, to_string, after_string = _around(self._reply({STRING_KEY: VALUE}), STRING_KEY, VALUE)
        after_name = common_prefix(opening, self._reply({}).partition(NAMES[0])[2])
        after_key, shared = common_prefix(to_value, to_string), common_prefix(between, after)
        if after_name == "(" and after_key.startswith("="):
            quote = shared.strip()  # Some templates put every value in quotes.
            between = between.removeprefix(quote)
            python = ParameterFormat(before_first="", between=between, after_key="=")
            return after_name, replace(python, value_quote=quote)
        after_value = shared[: max((found.end() for found in MARKER.finditer(shared)), default=0)]
        parameters = ParameterFormat(
            before_first=opening.removeprefix(after_name),
            between=between.removeprefix(after_value),
            after_key=after_key,
            before_value=re.sub("number|integer", TYPE, to_value.removeprefix(after_key)),
            after_value=after_value,
        )
        opener, closer = to_string.removeprefix(after_key), after_string.removesuffix(after)
        if not (after_key.strip() and closer + after_value):
            raise _UnlearnableError
        if opener == closer != "":  # These are quotes, so the string is a literal.
            return after_name, replace(parameters, quote="" if closer in "'\"" else closer)
        awkward = self._reply({STRING_KEY: _AWKWARD})
        _, to_awkward, after_awkward = _around(awkward, STRING_KEY, re.escape(_AWKWARD))
        guard = to_awkward.removeprefix(to_string), after_awkward.removesuffix(after_string)
        return after_name, replace(
            parameters,
            before_string=opener,
            after_string=closer + after_value,
            string_guard=guard if all(guard) else None,
        )

    def _starts_after_text(self) -> list[str]:
        reply = without_thought(self._prober.reply(calling(_ONE, text=TEXT)), self._reasoning)
        before, _, after = reply.partition(TEXT)
        start, found, _ = after.partition(NAMES[0])
        # Some templates take the text for reasoning.
        reasoning = self._reasoning
        is_thought = (
            reasoning and reasoning.opener.endswith(before.strip()) and reasoning.closer in start
        )
        return [start] if found and not is_thought else []

    def _trigger(self, start: str) -> str:
        """Returns the shortest beginning of a start that a reply without calls never has."""
        start = re.split(f"[{ID}{NUMBER}]", start)[0]
        with_text = self._prober.reply(calling(_ONE, text=TEXT)).partition(NAMES[0])[0]
        opener = self._reasoning.opener if self._reasoning else ""
        answer = without_thought(self._answer, self._reasoning)
        taken = (answer, opener, with_text.rpartition(TEXT)[0])
        # Prose may well hold JSON or a list, so a bracket alone triggers nothing.
        words = re.match(r"[^\[{]+[\[{]?", start)
        ends = (found.end() for found in (*MARKER.finditer(start), words) if found)
        candidates = (start[:end].rstrip() for end in ends)
        return next((each for each in candidates if not any(each in t for t in taken)), "")


def _around(text: str, *patterns: str) -> list[str]:
    """Returns the text before, between and after the patterns, which must come in this order."""
    parts = []
    for each in patterns:
        if not (found := re.search(each, text)):
            raise _UnlearnableError
        parts.append(text[: found.start()])
        text = text[found.end() :]
    return [*parts, text]


def _with_holes(markups: list[str]) -> tuple[str, ...]:
    """Leaves open what differs from call to call: an id, a repeated name or a number."""
    named = (re.sub(r"(call_)?probeid\w\w|probe_(alpha|beta)", ID, each) for each in markups)
    return tuple(dict.fromkeys(re.sub(r"(?<![\w|])\d+(?![\w|])", NUMBER, each) for each in named))


def _parsed(reply: str, calls: CallFormat) -> tuple[tuple[str, ...], list[str]]:
    parser = ReplyParser()
    parser.reset(ReplySyntax(calls=calls, tools=TOOLS, must_call=True), dict.fromkeys(NAMES, KINDS))
    pieces = parser.feed(reply)
    names = tuple(piece.name for piece in pieces if isinstance(piece, CallStart))
    return names, [piece.text for piece in pieces if isinstance(piece, CallArguments)]


def _as_json(values: tuple[dict[str, Any], ...]) -> list[str]:
    return [json.dumps(value) for value in values]
