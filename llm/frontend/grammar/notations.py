"""The ways in which a call's values are spelt, as Lark. Each must agree with its parser."""

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from llm.frontend.grammar.lark import ANY_TEXT, either, lexeme, with_tokens
from llm.frontend.grammar.schemas import WHITESPACE
from llm.frontend.grammar.string_rules import StringRule
from llm.frontend.syntax.formats import ParameterFormat
from llm.frontend.syntax.markup import escape, pattern, split_at_token

# Gives a lexeme's definition a name. Only a named one may use `&` and `~`.
Define = Callable[[str], str]

_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"\\(?:[^xuU]|x{_HEX}{{2}}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"
    rf"|u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}})"
)
_ONE_LINE = r"[^\n]*"
_GAP = f"(?:{WHITESPACE})?"
# A key that begins with one of these could be taken for a string, or for the end of the keys.
_NOT_FIRST = r"\s\"'<)\]}"
_ANY_STRING = StringRule()


class Punctuation(NamedTuple):
    opener: str
    comma: str
    closer: str
    empty: str


class Notation:
    """JSON, whose scalars llguidance compiles and whose grammar ignores space."""

    object = Punctuation('"{"', '","', '"}"', '"{" "}"')
    array = Punctuation('"["', '","', '"]"', '"[" "]"')

    def __init__(self, define: Define) -> None:
        self._define = define
        self.inner = self  # The notation of the values inside a container.

    def key(self, name: str) -> str:
        return f'{_json_literal(name)} ":"'

    def other_key(self, declared: list[str]) -> str:
        taken = f" & ~({' | '.join(map(_json_literal, declared))})" if declared else ""
        string = r'/"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
        return f'{self._define(string + taken)} ":"'

    def enclosed(self, value: str, may_be_string: bool) -> str:
        """Puts the markup of a parameter around a value that is no string."""
        return value


class LiteralNotation(Notation):
    """JSON's or Python's spelling of values. Space is written out, since strings may be raw."""

    def __init__(self, define: Define, markup: ParameterFormat, tokens: Mapping[str, int]) -> None:
        super().__init__(define)
        self._markup = markup
        self._tokens = tokens
        self._after_key = f"{_GAP}:{_GAP}"
        self._key_end = ":"
        self._has_bare_keys = bool(markup.quote)
        self.object, self.array = _spaced("{}"), _spaced("[]")

    @property
    def takes_json_strings(self) -> bool:
        return not self._markup.quote

    def key(self, name: str) -> str:
        if self._has_bare_keys and re.fullmatch(self._bare_key, name, re.DOTALL):
            return self._exact(escape(name) + self._after_key)
        return f"{self._quoted(StringRule(options=(name,)))} {self._exact(self._after_key)}"

    def other_key(self, declared: list[str], rule: StringRule = _ANY_STRING) -> str:
        rule = rule._replace(excluded=tuple(declared))
        keys = [self._quoted(rule)]
        if self._has_bare_keys:
            end = escape(self._key_end[0])
            keys.append(self._define(rule.raw(lexeme(rf"[^{_NOT_FIRST}{end}][^\n{end}]{{0,255}}"))))
        return f"{either(*keys)} {self._exact(self._after_key)}"

    def string(self, rule: StringRule) -> str:
        return self._quoted(rule)

    @property
    def _bare_key(self) -> str:
        return rf"(?!.*{re.escape(self._key_end)})[^{_NOT_FIRST}](?:.*\S)?"

    def _quoted(self, rule: StringRule) -> str:
        if quote := self._markup.quote:
            return f"{self._exact(escape(quote))} {self._raw(rule, quote)}"
        # A pattern can be enforced beside escapes only in JSON's own strings. So a strict tool
        # takes those, and any other leaves a string in single quotes free.
        double = self._define(rule.escaped('"', _ESCAPE))
        if rule.patterns and rule.is_strict:
            return double
        return either(double, self._define(rule._replace(patterns=()).escaped("'", _ESCAPE)))

    def _raw(
        self, rule: StringRule, closer: str, never_first: str = "", after_line: str = ""
    ) -> str:
        """Matches text as it is, through its closer. `after_line` closes the first line too."""
        before, token, after = split_at_token(closer, self._tokens)
        text = lexeme(ANY_TEXT)
        if never_first:
            text += f" & ~{lexeme(escape(never_first) + ANY_TEXT)}"
        if token:  # Only the token closes the text, which may therefore spell it.
            body = self._define(f"({rule.raw(text)}) {lexeme(escape(before))}")
            return f"{body} {self._exact(escape(token + after))}"
        # The closer may not come before the end, not even overlapping its own last occurrence.
        ends = [(text, ANY_TEXT, closer)]
        if after_line:
            ends.append((f"{text} & {lexeme(_ONE_LINE)}", _ONE_LINE, after_line))
        forms = (f"({rule.raw(body)}) {lexeme(escape(end))}" for body, _, end in ends)
        early = "|".join(before + escape(end) for _, before, end in ends)
        return self._define(f"({' | '.join(forms)}) & ~{lexeme(f'(?:{early})(?s:.+)')}")

    def _exact(self, expression: str) -> str:
        return with_tokens(expression, self._tokens)


class ParameterNotation(LiteralNotation):
    """The value of one parameter, with the markup around it."""

    def __init__(self, define: Define, markup: ParameterFormat, tokens: Mapping[str, int]) -> None:
        super().__init__(define, markup, tokens)
        self.inner = LiteralNotation(define, markup, tokens)

    @property
    def takes_json_strings(self) -> bool:
        return super().takes_json_strings and not self._markup.after_string

    def enclosed(self, value: str, may_be_string: bool) -> str:
        markup = self._markup
        if markup.value_quote and not may_be_string:
            quote = lexeme(escape(markup.value_quote))
            value = either(value, f"{quote} ({value}) {quote}")
        before, after = pattern(markup.before_value), escape(markup.after_value)
        return f"{self._exact(before)} ({value}) {self._exact(after)}"

    def string(self, rule: StringRule) -> str:
        markup = self._markup
        if not markup.after_string:
            return self.enclosed(self._quoted(rule), may_be_string=True)
        opener, closer = markup.string_guard or ("", "")
        forms = [self._raw(rule, markup.after_string, opener, markup.after_one_line)]
        if opener:
            forms.append(
                f"{lexeme(escape(opener))} {self._raw(rule, closer + markup.after_string)}"
            )
        return f"{self._exact(escape(markup.before_string))} {either(*forms)}"


class ArgumentsNotation(LiteralNotation):
    """The object of all a call's parameters."""

    def __init__(self, define: Define, markup: ParameterFormat, tokens: Mapping[str, int]) -> None:
        super().__init__(define, markup, tokens)
        self.inner = ParameterNotation(define, markup, tokens)
        self._after_key = pattern(markup.after_key)
        self._key_end = markup.after_key.strip()
        self._has_bare_keys = True
        first, between = (self._exact(pattern(m)) for m in (markup.before_first, markup.between))
        self.object = Punctuation(first, between, "", '""')


def _spaced(brackets: str) -> Punctuation:
    opener, closer = lexeme(escape(brackets[0]) + _GAP), lexeme(_GAP + escape(brackets[1]))
    return Punctuation(opener, lexeme(f"{_GAP},{_GAP}"), closer, f"{opener} {closer}")


def _json_literal(key: str) -> str:
    """Quotes the key once for JSON, and again for Lark."""
    quoted = json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False)
    return quoted.replace("\x7f", r"\u007f")  # Lark takes no raw DEL.
