"""JSON schemas as llguidance takes them."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from llguidance import LLMatcher

Json = dict[str, Any]

# These replace whatever options a schema brings. Bounded space stops a model from stalling.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,8}"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Under these keywords, keys are names that the user chose.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# llguidance enforces these in most forms, and refuses the rest even when told to be lenient.
_PARTLY_SUPPORTED = (
    *("type", "enum", "pattern", "patternProperties", "minProperties", "maxProperties"),
    *_BOUNDS,
)
# It holds numbers as doubles, and would silently round larger ones.
_LARGEST_EXACT = 2**53


class UnenforceableError(Exception):
    pass


def strict(schema: Json) -> Json:
    return _rewrite(schema, _tidied, _refusing_rounding) | {"x-guidance": _OPTIONS}


def lenient(schema: Json) -> Json:
    """Enforces what can be enforced, and skips each keyword that cannot."""
    options = {"x-guidance": _OPTIONS | {"lenient": True}}
    schema = _rewrite(schema, _tidied, _without_rounding)
    if not _compiles(schema | options):
        schema = _rewrite(schema, _without_refused_keywords)
        if not _compiles(schema | options):  # It contradicts itself, or refers to nothing.
            schema = {"type": "object"}
    return schema | options


def of_arguments(parameters: Json | None) -> Json:
    """Arguments are an object, whether or not the schema says so."""
    return parameters | {"type": "object", "nullable": False} if parameters else _NO_ARGUMENTS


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


def _tidied(schema: Json) -> Json:
    """Reads the dialects that tools really come in: OpenAPI's, Gemini's, and serializers'."""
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
    if key not in (*_BOUNDS, "const", "enum"):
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
    if keyword == "$ref":
        return not str(schema[keyword]).startswith("#")
    if keyword not in _PARTLY_SUPPORTED:
        return False
    # Tried alone, but for the keywords that decide whether it can be enforced.
    alone = {key: schema[key] for key in (keyword, "properties", "required") if key in schema}
    if schema.get("type") in ("integer", "number", "string"):
        alone["type"] = schema["type"]
    for key in alone.keys() & _NAMED_SCHEMAS:
        if isinstance(alone[key], dict):
            alone[key] = dict.fromkeys(alone[key], True)
    return not _compiles(alone)


def _compiles(schema: Json) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
