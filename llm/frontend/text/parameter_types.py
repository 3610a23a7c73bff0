"""Finds which types a tool's schema allows a parameter, for formats whose text does not tell."""

from collections.abc import Callable
from typing import Any

from llm.frontend.grammar import schemas
from llm.frontend.grammar.schemas import Json, keyword_or

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ALL = frozenset(TYPES)
_NAMES = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
# This runs on the engine's thread. Past these limits, a schema allows any type.
_MAX_DEPTH = 32
_MAX_SCHEMAS = 1024


def parameter_types(parameters: Json, key: str) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the parameter's types, and the strings that its schema lists as values."""
    walk = _Walk(parameters)
    return walk.combined(parameters, lambda each: walk.of_key(each, key)) or _ALL, walk.strings


def type_of(value: Any) -> str:
    return "null" if value is None else _NAMES.get(type(value), "boolean")


def named_types(schema: Json) -> frozenset[str]:
    """Returns the types that `type` allows. If it names no JSON type, it allows all."""
    given = keyword_or(schema, "type", [schema.get("type")])
    named = _ALL & {each.lower() for each in given if isinstance(each, str)}
    return (named | {"integer"} if "number" in named else named) or _ALL


def listed_values(schema: Json) -> list[Any] | None:
    """Returns the values of `const` or `enum` that fit the type. None if there are no such."""
    given = [schema["const"]] if "const" in schema else keyword_or(schema, "enum", [])
    types = named_types(schema)
    return [value for value in given if type_of(value) in types] or None


class _Walk:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._visits = 0
        self._path: list[int] = []
        self.strings: frozenset[str] = frozenset()

    def combined(self, schema: Any, own: Callable[[Json], frozenset[str]]) -> frozenset[str]:
        """Combines what `own` says of the schema and of each that it refers to."""
        self._visits += 1
        is_past_limits = self._visits > _MAX_SCHEMAS or len(self._path) > _MAX_DEPTH
        if not isinstance(schema, dict) or is_past_limits:
            return frozenset() if schema is False else _ALL
        self._path.append(id(schema))
        types = own(schema)
        for part in (schemas.referenced(schema, self._root), *keyword_or(schema, "allOf", [])):
            types &= self.combined(part, own)
        for keyword in ("anyOf", "oneOf"):
            if options := keyword_or(schema, keyword, []):
                types &= frozenset().union(*(self.combined(each, own) for each in options))
        self._path.pop()
        return types

    def of_key(self, schema: Json, key: str) -> frozenset[str]:
        if key in (properties := keyword_or(schema, "properties", {})):
            return self._of_value(properties[key])
        others = [schema.get("additionalProperties")]
        if patterns := keyword_or(schema, "patternProperties", {}):
            others = [*patterns.values(), *filter(None, others)]
        return frozenset().union(*map(self._of_value, others))

    def _of_value(self, schema: Any) -> frozenset[str]:
        types = self.combined(schema, self._own_types)
        is_nullable = isinstance(schema, dict) and schema.get("nullable") is True
        return types | {"null"} if is_nullable else types

    def _own_types(self, schema: Json) -> frozenset[str]:
        values = listed_values(schema)
        self.strings |= {value for value in values or () if isinstance(value, str)}
        types = frozenset(map(type_of, values)) if values else named_types(schema)
        return types | {"null"} if schema.get("nullable") is True else types
