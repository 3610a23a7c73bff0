"""JSON schemas as llguidance takes them."""

from typing import Any

from llguidance import LLMatcher

Json = dict[str, Any]

# These replace whatever options a schema brings. Bounded space stops a model from stalling.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,8}"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Under these keywords, keys are names that the user chose.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
# llguidance enforces these in most forms, and refuses the rest even when told to be lenient.
_PARTLY_SUPPORTED = ("pattern", "patternProperties", "minProperties", "maxProperties", "multipleOf")


def strict(schema: Json) -> Json:
    return schema | {"x-guidance": _OPTIONS}


def lenient(schema: Json) -> Json:
    """Enforces what can be enforced, and skips each keyword that cannot."""
    relaxed = schema | {"x-guidance": _OPTIONS | {"lenient": True}}
    return relaxed if _compiles(relaxed) else _without_refused_keywords(relaxed)


def of_arguments(parameters: Json | None) -> Json:
    """Arguments are an object, whether or not the schema says so."""
    return parameters | {"type": "object"} if parameters else _NO_ARGUMENTS


def _compiles(schema: Json) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _without_refused_keywords(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_refused_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _PARTLY_SUPPORTED and not _compiles(_keyword_alone(schema, key)):
            continue
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _without_refused_keywords(each) for name, each in value.items()}
        else:
            kept[key] = value if key in _DATA else _without_refused_keywords(value)
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # It would now forbid the patterns' keys.
    return kept


def _keyword_alone(schema: Json, keyword: str) -> Json:
    """The keyword, beside the names that decide whether it can be enforced."""
    alone = {key: schema[key] for key in (keyword, "properties", "required") if key in schema}
    for key in alone.keys() & _NAMED_SCHEMAS:
        if isinstance(alone[key], dict):
            alone[key] = dict.fromkeys(alone[key], True)
    return alone
