"""Validates answers against their schemas. Run as a process, it takes one on each line.

A pattern can backtrack, and references can multiply, without any bound. In a process of its own
such a validation holds no lock of the server's, and the kernel ends it when its time is up.
"""

import json
import resource
import signal
import sys
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import regex
from referencing import Registry

from llm.errors import first_line
from llm.frontend.grammar import schemas
from llm.frontend.grammar.schema_tree import Json
from llm.frontend.grammar.string_formats import has_format

_MAX_BYTES = 2 << 30
_MAX_DETAIL = 300
_DRAFT_7 = jsonschema.Draft7Validator.VALIDATORS
_LATEST = jsonschema.Draft202012Validator.VALIDATORS

Errors = Iterator[Any]


def find_fault(schema: Json, answer: str) -> str | None:
    """Says why the answer does not pass, or returns None if it is valid."""
    try:
        # An empty registry fetches no `$ref`, unlike the default one.
        validator = _Validator(schemas.standard(schema), registry=Registry())
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(answer)))
    except json.JSONDecodeError:
        return "it is not whole JSON."
    except Exception as failure:  # A malformed schema raises errors of many kinds.
        return f"the schema could not be applied: {first_line(failure)[:_MAX_DETAIL]}"
    if error is None:
        return None
    detail = f"{error.json_path}: {error.message}"[:_MAX_DETAIL]
    return f"the keyword `{error.validator or 'false'}` fails at {detail}"


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    r"""Uses `regex`, as the next two do, because `re` lacks `\p{L}` and `(?<name>)`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, each in patterns.items():
            if regex.search(pattern, key):
                yield from validator.descend(value[key], each, path=key, schema_path=pattern)


def _additional_properties(validator: Any, other: Any, value: Any, schema: Json) -> Errors:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", {})
        matched = {key: True for key in value if any(regex.search(p, key) for p in patterns)}
        known = {"properties": matched | schema.get("properties", {})}
        yield from _LATEST["additionalProperties"](validator, other, value, known)


def _format(validator: Any, name: str, value: Any, schema: Json) -> Errors:
    """Asserts the formats that the grammar does, since they may tell a `oneOf`'s options apart."""
    if isinstance(value, str) and not has_format(value, name):
        yield jsonschema.ValidationError(f"{value!r} is not a {name}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    """Divides the decimals as they were written. In binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, is_asked: bool, value: Any, schema: Json) -> Errors:
    """Takes linear time, where jsonschema compares each pair of objects."""
    if is_asked and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield jsonschema.ValidationError("an item comes twice")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("array", *map(_hashable, value))
    return ("boolean", value) if isinstance(value, bool) else value


def _items(validator: Any, items: Any, value: Any, schema: Json) -> Errors:
    draft = _DRAFT_7 if isinstance(items, list) else _LATEST
    yield from draft["items"](validator, items, value, schema)


def _additional_items(validator: Any, rest: Any, value: Any, schema: Json) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _DRAFT_7["additionalItems"](validator, rest, value, schema)


# Schemas seldom name their draft, so this takes draft 7's keywords beside the latest ones.
_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "format": _format,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
        "items": _items,
        "additionalItems": _additional_items,
        "dependencies": _DRAFT_7["dependencies"],
    },
)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    for line in sys.stdin.buffer:
        schema, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        print(json.dumps(find_fault(schema, answer)), flush=True)


if __name__ == "__main__":
    main()
