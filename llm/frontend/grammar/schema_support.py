"""Finds out what llguidance can do with a schema, mostly by asking it."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from llm.frontend.grammar.schema_tree import (
    BOUNDS,
    DATA,
    NAMED_SCHEMAS,
    Json,
    UnenforceableError,
    keyword_or,
    referenced,
)

TOO_LARGE = "it is too large. Use fewer properties, references or alternatives."
# llguidance recurses over an object's keys and along references. It overflows its stack, which
# ends the process, at about twice these numbers.
MAX_KEYS = 16_000
MAX_LEVELS = 1_000
# llguidance enforces these in most forms, and refuses the rest even when told to be lenient.
PARTLY_SUPPORTED = (
    *("pattern", "patternProperties", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "minItems", "maxItems", *BOUNDS),
)
# llguidance holds numbers as doubles, and would silently round larger ones.
LARGEST_EXACT = 2**53


def compile_error(schema: Json) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def plain_reason(error: str) -> str:
    """Puts llguidance's error on one line, without what only its own developers can act on."""
    if any(sign in error for sign in ("symbols.len()", "schema too large", "grammar size (")):
        return TOO_LARGE
    return " ".join(error.partition("<backtrace>")[0].split())[:500]


def is_rounded(keyword: str, value: Any) -> bool:
    if keyword not in (*BOUNDS, "const", "enum"):
        return False
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(is_rounded(keyword, item) for item in items)
    return isinstance(value, int | float) and abs(value) > LARGEST_EXACT


def without_refused(schema: Json, keywords: Iterable[str]) -> Json:
    """Drops those of the keywords that llguidance refuses in the form that they have here."""
    refused = [key for key in keywords if key in schema and _is_refused(schema, key)]
    if "patternProperties" in refused:
        refused.append("additionalProperties")  # It would now forbid the patterns' keys.
    return {key: value for key, value in schema.items() if key not in refused}


def _is_refused(schema: Json, keyword: str) -> bool:
    # Compile the keyword with only those others that decide whether it can be enforced.
    alone = {key: schema[key] for key in (keyword, "properties", "required") if key in schema}
    if schema.get("type") in ("integer", "number", "string"):
        alone["type"] = schema["type"]
    for key in alone.keys() & NAMED_SCHEMAS:
        if isinstance(alone[key], dict):
            alone[key] = dict.fromkeys(alone[key], True)
    return bool(compile_error(alone))


def key_matches(pattern: str, key: str) -> bool | None:
    """Whether the key matches the pattern. None if llguidance cannot read the pattern."""
    error = compile_error({"type": "string", "const": key, "pattern": pattern})
    if error and "Unsatisfiable" not in error:
        return None
    return not error


def has_overlapping_options(schema: Json) -> bool:
    """Whether llguidance fails to prove that the options of each `oneOf` exclude one another."""
    refuse_oversized(schema)
    error = compile_error(schema)
    if error and "oneOf" not in error:  # It stopped before it had seen them all.
        raise UnenforceableError(error)
    return bool(error)


def are_disjoint(patterns: list[str]) -> bool:
    return not compile_error({"patternProperties": dict.fromkeys(patterns, True)})


def admits_a_key(schema: Json) -> bool:
    """Whether an object of this schema can have any key. True if that cannot be told."""
    matcher = byte_matcher(schema)
    return matcher.is_error() or matcher.try_consume_tokens(list(b'{"')) == 2


def byte_matcher(schema: Json) -> LLMatcher:
    """Returns a matcher whose tokens are bytes."""
    return LLMatcher(_bytes(), LLMatcher.grammar_from_json_schema(schema), log_level=0)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def refuse_oversized(root: Json) -> None:
    """Refuses a schema that would overflow llguidance's stack. It walks in llguidance's order."""
    pending: list[tuple[Any, int]] = [(root, 0)]
    seen = set()
    while pending:
        schema, level = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if level > MAX_LEVELS:
            raise UnenforceableError(TOO_LARGE)
        children = []
        for keyword, value in schema.items():
            if keyword == "$ref":
                children.append(referenced(schema, root))
            elif keyword in DATA:
                _refuse_wide(value)
            elif keyword in ("properties", "patternProperties"):
                children += keyword_or(schema, keyword, {}).values()
            elif keyword != "$defs":
                children += keyword_or(schema, keyword, [value])
        pending += ((child, level + 1) for child in reversed(children))


def _refuse_wide(value: Any) -> None:
    if isinstance(value, dict) and len(value) > MAX_KEYS:
        raise UnenforceableError(TOO_LARGE)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_wide(item)
