"""Reads a value's conjuncts: the schemas that it must all match, with `$ref` and `allOf` expanded.

Each holds either only `anyOf`, or only keywords of `_KEYWORDS`.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from llm.frontend.grammar.schema_tree import BOUNDS, TYPES, Json, keyword_or, referenced

_OBJECT_KEYWORDS = (
    *("properties", "required", "additionalProperties", "patternProperties"),
    *("unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"),
)
_ARRAY_KEYWORDS = ("items", "prefixItems", "additionalItems", "minItems", "maxItems")
SCALAR_KEYWORDS = (
    *("type", "const", "enum", "format", "pattern", "minLength", "maxLength"),
    *BOUNDS,
)
_KEYWORDS = frozenset((*_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS, *SCALAR_KEYWORDS))
_CONDITIONALS = ("then", "else", "dependentSchemas", "dependencies")
_TYPE_NAMES = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
NOTHING: Json = {"anyOf": []}  # What the schema `false` means.


def own_conjuncts(schema: Json | bool, root: Json) -> list[Json]:
    """Returns a schema's own conjuncts, without annotations. `oneOf` is read as `anyOf`."""
    if isinstance(schema, bool):
        return [] if schema else [NOTHING]
    own = {key: value for key, value in schema.items() if key in _KEYWORDS}
    is_dangling = "$ref" in schema and referenced(schema, root) is None
    if is_dangling or schema.keys() & _CONDITIONALS:  # The skipped part may declare keys.
        own.setdefault("additionalProperties", True)
    unions = (keyword_or(schema, keyword, []) for keyword in ("anyOf", "oneOf"))
    return [*([own] if own else []), *({"anyOf": options} for options in unions if options)]


def all_of(conjuncts: list[Json]) -> Json:
    conjuncts = [each for each in conjuncts if each]
    return {"allOf": conjuncts} if len(conjuncts) > 1 else next(iter(conjuncts), {})


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_NAMES.get(type(value), "boolean")


def allowed_types(conjuncts: Sequence[Json]) -> list[str]:
    return [kind for kind in TYPES if all(kind in _named_types(each) for each in conjuncts)]


def allowed_values(conjuncts: list[Json]) -> list[Any] | None:
    """Returns the values that every `const` and `enum` lists. None if there is no such list."""
    lists = [values for each in conjuncts if (values := _listed_values(each))]
    if not lists:
        return None
    types = allowed_types(conjuncts)
    others = [set(map(_canonical, values)) for values in lists[1:]]
    fitting = (value for value in lists[0] if type_of(value) in types)
    return [value for value in fitting if all(_canonical(value) in each for each in others)]


def schema_of_value(value: Any) -> Json:
    """Returns a schema that only this value matches, with `const` for its scalars alone."""
    if isinstance(value, dict):
        properties = {key: schema_of_value(each) for key, each in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed
    if isinstance(value, list):
        length = {"minItems": len(value), "maxItems": len(value)}
        return {"type": "array", "prefixItems": list(map(schema_of_value, value))} | length
    return {"const": value}


def schema_of_key(conjunct: Json, key: str) -> Any:
    other = None if "patternProperties" in conjunct else conjunct.get("additionalProperties")
    return keyword_or(conjunct, "properties", {}).get(key, other)


def item_schemas(conjunct: Json) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and the schema of the rest."""
    if isinstance(items := conjunct.get("items"), list):  # This is how draft 7 writes a tuple.
        return items, conjunct.get("additionalItems")
    return keyword_or(conjunct, "prefixItems", []), items


def counts(conjuncts: list[Json], keyword: str) -> list[int]:
    counts = (each.get(keyword) for each in conjuncts)
    return [count for count in counts if type(count) is int and 0 <= count < 2**31 - 1]


def _named_types(schema: Json) -> list[str]:
    """Returns the types that `type` allows. If it names no JSON type, it allows all."""
    given = keyword_or(schema, "type", [schema.get("type")])
    named = [kind for kind in TYPES if kind in given or (kind == "integer" and "number" in given)]
    return named or list(TYPES)


def _listed_values(schema: Json) -> list[Any] | None:
    """Returns the values of `const` or `enum` that fit the type. None if there are no such."""
    given = [schema["const"]] if "const" in schema else keyword_or(schema, "enum", [])
    types = _named_types(schema)
    return [value for value in given if type_of(value) in types] or None


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
