"""Turns a call's arguments into JSON text, while the model is still writing them."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress

import msgspec

from llm.frontend.syntax.formats import ParameterFormat, ParameterKinds, ValueKinds
from llm.frontend.syntax.markup import escape, pattern
from llm.frontend.text.reader import Reader, Waiting

Write = Callable[[str], None]

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_INTEGER = "-?(?:0|[1-9][0-9]{0,63})"  # Longer digits are taken for a string, and are not held.
_SCALARS = {
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]{{1,64}})?(?:[eE][+-]?[0-9]{{1,3}})?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
_CONTAINERS = {"array": r"\[", "object": r"\{"}
_ESCAPE = r"\\(?:x(\w\w)|U(\w{8})|(u\w{4}|[\"\\/bfnrt])|([^xuU]))"
# Python keeps the backslash of any other escape.
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "\n": ""}


def copy_json_object(reader: Reader, write: Write) -> Waiting[None]:
    yield from reader.skip_space()
    depth, in_string, is_escaped = 0, False, False
    while True:
        for end, character in enumerate(reader.text, 1):
            if is_escaped:
                is_escaped = False
            elif character == '"':
                in_string = not in_string
            elif in_string:
                is_escaped = character == "\\"
            elif character in "{}":
                depth += 1 if character == "{" else -1
                if not depth:
                    write(reader.text[:end])
                    reader.text = reader.text[end:]
                    return
        write(reader.text)
        reader.text = ""
        yield


class ParameterParser:
    """Reads the arguments of one call in a `ParameterFormat`."""

    def __init__(self, reader: Reader, parameters: ParameterFormat, write: Write) -> None:
        self._reader = reader
        self._format = parameters
        self._write = write
        self._quote = escape(parameters.quote) or "[\"']"

    def read(self, parameters: ParameterKinds) -> Waiting[None]:
        reader, markup = self._reader, self._format
        self._write("{")
        before_key, comma = pattern(markup.before_first) or r"(?=[^)\]}])", ""
        while (yield from reader.accept(before_key)):
            self._write(comma)
            key = yield from self._key(pattern(markup.after_key))
            kinds = parameters.get(key) or parameters[None]
            if markup.is_typed_by_schema:
                yield from self._typed_value(kinds)
            elif markup.after_string and (yield from reader.accept(escape(markup.before_string))):
                yield from self._bare_string()
            elif markup.value_quote and "string" not in kinds.types:
                is_quoted = yield from reader.accept(escape(markup.value_quote))
                yield from self._literal()
                yield from reader.expect(escape(markup.value_quote) if is_quoted else "")
            else:
                yield from self._value()
            before_key, comma = pattern(markup.between), ", "
        self._write("}")

    def _key(self, after: str) -> Waiting[str]:
        """Reads a key, which is quoted if it could not stand bare, and the markup after it."""
        if quote := (yield from self._reader.accept(self._quote)):
            parts: list[str] = []
            yield from self._string(quote[0], parts.append)
            key: str = json.loads("".join(parts))
            yield from self._reader.expect(after)
        else:
            key = (yield from self._reader.expect(f"(.*?){after}"))[1]
        self._write(f'"{_escaped(key)}": ')
        return key

    def _typed_value(self, kinds: ValueKinds) -> Waiting[None]:
        """Where a string is allowed, the text is one unless it spells another allowed type.

        A string that the schema lists is never read as anything else.
        """
        reader, closer, types = self._reader, self._format.after_string, kinds.types
        if "string" not in types:
            yield from self._value()
            return
        ahead = escape(closer.lstrip())
        scalars = [rf"(?:{_SCALARS[kind]})(?=\n?{ahead})" for kind in types & _SCALARS.keys()]
        brackets = [_CONTAINERS[kind] for kind in types & _CONTAINERS.keys()]
        others = "|".join(sorted(scalars + brackets))
        if not others or not (yield from reader.peek(others)):
            yield from self._bare_string()
            return
        parts: list[str] = []
        yield from self._bare_text(parts.append)
        text = "".join(parts)
        self._write((text not in kinds.strings and _as_json(text)) or f'"{_escaped(text)}"')

    def _bare_string(self) -> Waiting[None]:
        closer, guard = self._format.after_string, self._format.string_guard
        if guard and (yield from self._reader.accept(escape(guard[0]))):
            yield from self._raw_string(guard[1] + closer, self._write)
            return
        self._write('"')
        yield from self._bare_text(lambda text: self._write(_escaped(text)))
        self._write('"')

    def _bare_text(self, release: Write) -> Waiting[None]:
        if not (yield from self._reader.release_line(self._format.after_one_line, release)):
            yield from self._reader.release_until(self._format.after_string, release)

    def _value(self) -> Waiting[None]:
        yield from self._reader.expect(pattern(self._format.before_value))
        yield from self._literal()
        yield from self._reader.expect(escape(self._format.after_value))

    def _literal(self) -> Waiting[None]:
        reader, brackets = self._reader, []
        while True:
            yield from reader.skip_space()
            if quote := (yield from reader.accept(self._quote)):
                yield from self._string(quote[0], self._write)
            else:
                lexeme = (yield from reader.expect(r"[\[\]{},]|[\w.+-]+(?=[^\w.+-])"))[0]
                self._write(", " if lexeme == "," else _PYTHON_WORDS.get(lexeme, lexeme))
                if lexeme in ("[", "{"):
                    brackets.append(lexeme)
                elif lexeme in ("]", "}") and brackets:
                    brackets.pop()
                if lexeme in ("{", ",") and brackets[-1:] == ["{"]:
                    yield from reader.skip_space()
                    if not reader.text.startswith("}"):
                        yield from self._key(r"\s*:")
            if not brackets:
                return

    def _string(self, quote: str, write: Write) -> Waiting[None]:
        """Reads a literal's string, from after its opening quote."""
        if self._format.quote:
            yield from self._raw_string(quote, write)
            return
        write('"')
        while True:
            found = yield from self._reader.expect(rf"{_ESCAPE}|{quote}|[^\\{quote}]+")
            byte, code, in_json, other = found.groups()
            if found[0] == quote:
                break
            if in_json:
                write(found[0])
            elif byte or code:
                write(_escaped(chr(int(byte or code, 16))))
            else:
                write(_escaped(_PYTHON_ESCAPES.get(other, found[0])))
        write('"')

    def _raw_string(self, closer: str, write: Write) -> Waiting[None]:
        write('"')
        yield from self._reader.release_until(closer, lambda text: write(_escaped(text)))
        write('"')


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json(text: str) -> str | None:
    """Returns the JSON for a value in JSON's or Python's spelling, or None if it is neither."""
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(text)
        return text
    with suppress(ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
        encoded = json.dumps(value, ensure_ascii=False)
        # This refuses what Python can spell and JSON cannot, such as a tuple.
        return encoded if msgspec.json.decode(encoded) == value else None
    return None
