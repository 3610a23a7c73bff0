"""Rewrites JSON schemas into the form that llguidance takes."""

import json
from functools import partial
from typing import Literal
from urllib.parse import quote

from llm.frontend.grammar.schema_loosening import loosened, without_fragile_keywords
from llm.frontend.grammar.schema_merging import merged, merged_openly
from llm.frontend.grammar.schema_support import (
    PARTLY_SUPPORTED,
    compile_error,
    has_overlapping_options,
    is_rounded,
    refuse_oversized,
    without_refused,
)
from llm.frontend.grammar.schema_tree import (
    DATA,
    Json,
    UnenforceableError,
    rewrite,
    with_plain_references,
)
from llm.frontend.grammar.string_formats import with_real_dates

# How closely a grammar follows its schema. Only an exact one admits no invalid value.
Precision = Literal["exact", "close", "coarse"]

# Whitespace between JSON tokens is bounded, so that a model cannot write it for ever.
WHITESPACE = r"(?:[\x20\x0A\x0D\x09]{1,8}|\x0A\x20{8,32})"
# These replace whatever options a schema brings.
_STRICT = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
_LENIENT = {"x-guidance": {"whitespace_pattern": WHITESPACE, "lenient": True}}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def strict(schema: Json) -> Json:
    """Prepares a schema that is enforced in full, with its keys in order, or else refused."""
    schema = rewrite(standard(schema), _refusing_rounding)
    # Options that differ once they are closed may still overlap for a validator.
    if '"oneOf"' in json.dumps(schema) and has_overlapping_options(merged_openly(schema)):
        raise UnenforceableError("the options of a oneOf may overlap. Use anyOf.")
    return _finished(merged(schema)) | _STRICT


def approximate(schema: Json, is_coarse: bool) -> Json:
    """Prepares as much of a schema as can be enforced, with its keys in order.

    A coarse one also goes without the keywords that llguidance may refuse only in combination.
    """
    schema = rewrite(standard(schema), loosened)
    if is_coarse:
        schema = rewrite(schema, without_fragile_keywords)
    schema = rewrite(merged(schema), partial(without_refused, keywords=PARTLY_SUPPORTED))
    return _finished(schema) | _LENIENT


def standard(schema: Json) -> Json:
    """Translates other dialects. The schema keeps its meaning."""
    return rewrite(with_plain_references(schema), _in_standard_dialect)


def normalized(schema: Json) -> Json:
    """Prepares the schema of a tool that is not strict, whose times need no offset.

    It translates other dialects, and drops the keywords whose numbers would be rounded.
    """
    return rewrite(standard(schema), _without_rounding, partial(with_real_dates, may_be_local=True))


def lenient(schema: Json) -> Json | None:
    """Drops what llguidance cannot enforce of a normalized schema. None if no value matches."""
    schema = _finished(schema)
    if compile_error(schema | _LENIENT):
        keywords = ("type", "enum", *PARTLY_SUPPORTED)
        schema = rewrite(schema, partial(without_refused, keywords=keywords))
        if error := compile_error(schema | _LENIENT):
            return None if "Unsatisfiable" in error else dict(_LENIENT)
    return schema | _LENIENT


def of_arguments(parameters: Json | None) -> Json:
    """Returns the schema of a tool's arguments: an object, whether or not it says so."""
    return parameters | {"type": "object", "nullable": False} if parameters else _NO_ARGUMENTS


def _finished(schema: Json) -> Json:
    refuse_oversized(schema)
    return rewrite(schema, with_real_dates)


def _in_standard_dialect(schema: Json) -> Json:
    """Translates OpenAPI's `nullable`, Gemini's upper-case types and serializers' nulls."""
    schema = {k: v for k, v in schema.items() if k != "$schema" and (v is not None or k in DATA)}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = kind.lower()
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = quote(reference, safe="#/$%:~")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        is_flag = isinstance(schema.get(exclusive), bool)  # So it is in draft 4 and OpenAPI.
        if is_flag and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.pop("nullable", False) is not True:
        return schema
    definitions = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
    return definitions | {"anyOf": [schema, {"type": "null"}]}


def _refusing_rounding(schema: Json) -> Json:
    for key, value in schema.items():
        if is_rounded(key, value):
            raise UnenforceableError(f"{key} holds a number beyond 2^53")
    return schema


def _without_rounding(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if not is_rounded(key, value)}
