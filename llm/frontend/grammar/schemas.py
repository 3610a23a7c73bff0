"""Rewrites JSON schemas into the form that llguidance takes."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote

from llguidance import LLMatcher

Json = dict[str, Any]

# Whitespace between JSON tokens is bounded, so that a model cannot write it for ever.
WHITESPACE = r"[\x20\x0A\x0D\x09]{1,8}"
# These replace whatever options a schema brings.
_OPTIONS = {"whitespace_pattern": WHITESPACE}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Under these keywords, keys are names that the user chose.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# llguidance enforces these in most forms, and refuses the rest even when told to be lenient.
_PARTLY_SUPPORTED = (
    *("type", "enum", "pattern", "patternProperties", "minProperties", "maxProperties"),
    *BOUNDS,
)
# llguidance holds numbers as doubles, and would silently round larger ones.
_LARGEST_EXACT = 2**53
_COMBINATORS = ("allOf", "anyOf", "oneOf")
# An object that combines more schemas or keys than this is left open, which bounds the work.
_MAX_COMBINED_SCHEMAS = 64
_MAX_COMBINED_KEYS = 256


class UnenforceableError(Exception):
    """Says why a schema or a grammar cannot be enforced."""


def strict(schema: Json) -> Json:
    """Prepares a schema that is enforced in full, with its keys in order, or else refused."""
    schema = _rewrite(schema, _in_standard_dialect, _refusing_rounding)
    _forbid_undeclared_keys(schema)
    return schema | {"x-guidance": _OPTIONS}


def normalized(schema: Json) -> Json:
    """Translates other dialects, and drops the keywords whose numbers would be rounded."""
    return _rewrite(schema, _in_standard_dialect, _without_rounding)


def lenient(schema: Json) -> Json | None:
    """Drops what llguidance cannot enforce of a normalized schema. None if no value matches."""
    options = {"x-guidance": _OPTIONS | {"lenient": True}}
    if _compile_error(schema | options):
        schema = _rewrite(schema, _without_refused_keywords)
        if error := _compile_error(schema | options):
            return None if "Unsatisfiable" in error else options
    return schema | options


def of_arguments(parameters: Json | None) -> Json:
    """Returns the schema of a tool's arguments: an object, whether or not it says so."""
    return parameters | {"type": "object", "nullable": False} if parameters else _NO_ARGUMENTS


def applied(given: list[Any], root: Json, combinators: tuple[str, ...]) -> Iterator[Json | bool]:
    """Yields the given schemas, and those that their `$ref` and `combinators` lead to."""
    pending, seen = given[::-1], set()
    while pending:
        schema = pending.pop()
        if id(schema) in seen or not isinstance(schema, dict | bool):
            continue
        seen.add(id(schema))
        yield schema
        if isinstance(schema, dict):
            for combinator in combinators:
                pending += reversed(keyword_or(schema, combinator, []))
            pending.append(referenced(schema, root))


def declared_keys(schemas: list[Json]) -> dict[str, None]:
    """Returns the keys under `properties`, as an ordered set."""
    return dict.fromkeys(key for each in schemas for key in keyword_or(each, "properties", {}))


def required_keys(schemas: list[Json]) -> dict[str, None]:
    """Returns the keys under `required`, as an ordered set."""
    keys = (key for each in schemas for key in keyword_or(each, "required", []))
    return dict.fromkeys(key for key in keys if isinstance(key, str))


def asks_for_other_keys(schemas: list[Json]) -> bool:
    """Whether one of an object's schemas calls for keys that have no declared name or pattern."""
    keywords = ("additionalProperties", "unevaluatedProperties", "propertyNames")
    named = len(declared_keys(schemas) | required_keys(schemas))
    return any(
        any(each.get(keyword, False) is not False for keyword in keywords)
        or keyword_or(each, "minProperties", 0) > named
        for each in schemas
    )


def keyword_or(schema: Json, keyword: str, default: object) -> Any:
    """Returns the keyword's value, or the default if it is absent or of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, type(default)) else default


def referenced(schema: Json, root: Json) -> Any:
    """Returns what the schema's `$ref` points at, or None if it is no pointer into `root`."""
    start, *path = unquote(keyword_or(schema, "$ref", "")).split("/")
    target: Any = root if start == "#" else None
    try:
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _forbid_undeclared_keys(root: Json) -> None:
    """Closes, in place, each object that declares properties and asks for no others.

    Otherwise a model that has passed a key's place in the order writes a misspelling of it.
    """
    closable, combined = [], []
    for schema in _reachable([root], root):
        found = islice(applied([schema], root, _COMBINATORS), _MAX_COMBINED_SCHEMAS + 1)
        parts = [part for part in found if isinstance(part, dict)]
        is_combined = _is_combined(schema, parts)
        if is_combined:
            combined += _children(schema, root)
        if (is_combined or schema.get("properties")) and not _is_too_large(parts):
            closable.append((schema, parts))
    # Closing one part of a combination would forbid the keys that the other parts declare.
    left_open = set(map(id, _reachable(combined, root)))
    for schema, parts in closable:
        has_patterns = any("patternProperties" in part for part in parts)
        is_decided = id(schema) in left_open or "additionalProperties" in schema
        if declared_keys(parts) and not (is_decided or has_patterns or asks_for_other_keys(parts)):
            keys = dict.fromkeys(declared_keys(parts) | required_keys(parts), True)
            schema["properties"] = keys | keyword_or(schema, "properties", {})
            schema["additionalProperties"] = False


def _is_combined(schema: Json, parts: list[Json]) -> bool:
    """Whether several of its parts, of which it is the first, may describe one value's keys."""
    keywords = ("properties", "required", "items", "prefixItems", "additionalProperties")
    at_once = len(schema.keys() & ("$ref", "anyOf", "oneOf")) + len(keyword_or(schema, "allOf", []))
    if len(parts) > _MAX_COMBINED_SCHEMAS:  # Some parts are unknown, so assume the worst.
        return at_once > 1 or bool(schema.keys() & keywords)
    others = [found for part in parts[1:] if (found := part.keys() & keywords)]
    if schema.get("properties"):  # Parts that only require keys need not stay open.
        return any(found != {"required"} for found in others)
    if schema.keys() & keywords:
        return bool(others)
    return at_once > 1 and len(others) > 1


def _is_too_large(parts: list[Json]) -> bool:
    keys = sum(
        len(keyword_or(part, "properties", {})) + len(keyword_or(part, "required", []))
        for part in parts[1:]
    )
    return len(parts) > _MAX_COMBINED_SCHEMAS or keys > _MAX_COMBINED_KEYS


def _reachable(starts: list[Any], root: Json) -> list[Json]:
    pending, found = list(starts), {}
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += _children(schema, root)
    return list(found.values())


def _children(schema: Json, root: Json) -> list[Any]:
    """Returns the schemas that this one uses, for the same value or for a value inside it."""
    children = [referenced(schema, root)]
    for keyword in ("properties", "patternProperties"):
        children += keyword_or(schema, keyword, {}).values()
    for keyword in (*_COMBINATORS, "additionalProperties", "prefixItems", "items"):
        children += keyword_or(schema, keyword, [schema.get(keyword)])
    return children


def _rewrite(schema: Json, *edits: Callable[[Json], Json]) -> Json:
    """Applies the edits to the schema, and to each one inside it."""

    def inside(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inside, value))
        return _rewrite(value, *edits) if isinstance(value, dict) else value

    for edit in edits:
        schema = edit(schema)
    rewritten = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            rewritten[key] = {name: inside(each) for name, each in value.items()}
        else:
            rewritten[key] = value if key in _DATA else inside(value)
    return rewritten


def _in_standard_dialect(schema: Json) -> Json:
    """Translates OpenAPI's `nullable`, Gemini's upper-case types and serializers' nulls."""
    schema = {k: v for k, v in schema.items() if k != "$schema" and (v is not None or k in _DATA)}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = kind.lower()
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = quote(reference, safe="#/$%:~")
    if schema.pop("nullable", False) is not True:
        return schema
    definitions = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
    return definitions | {"anyOf": [schema, {"type": "null"}]}


def _is_rounded(key: str, value: Any) -> bool:
    if key not in (*BOUNDS, "const", "enum"):
        return False
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_is_rounded(key, item) for item in items)
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT


def _refusing_rounding(schema: Json) -> Json:
    for key, value in schema.items():
        if _is_rounded(key, value):
            raise UnenforceableError(f"{key} holds a number beyond 2^53")
    return schema


def _without_rounding(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if not _is_rounded(key, value)}


def _without_refused_keywords(schema: Json) -> Json:
    kept = {key: value for key, value in schema.items() if not _is_refused(schema, key)}
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # It would now forbid the patterns' keys.
    return kept


def _is_refused(schema: Json, keyword: str) -> bool:
    if keyword not in _PARTLY_SUPPORTED:
        return False
    # Compile the keyword with only those others that decide whether it can be enforced.
    alone = {key: schema[key] for key in (keyword, "properties", "required") if key in schema}
    if schema.get("type") in ("integer", "number", "string"):
        alone["type"] = schema["type"]
    for key in alone.keys() & _NAMED_SCHEMAS:
        if isinstance(alone[key], dict):
            alone[key] = dict.fromkeys(alone[key], True)
    return bool(_compile_error(alone))


def _compile_error(schema: Json) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
