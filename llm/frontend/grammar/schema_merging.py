"""Merges the schemas that apply to one value, so that each object's keys are known in one place.

An object that declares properties is then closed, unless it asks for other keys. Otherwise a model
that has passed a key's place in the order writes a misspelling of it. Closing the parts of an
`allOf` one by one would forbid the keys that the other parts declare.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from llm.frontend.grammar import schema_support
from llm.frontend.grammar.conjuncts import NOTHING
from llm.frontend.grammar.schema_tree import (
    Json,
    UnenforceableError,
    applied,
    asks_for_other_keys,
    declared_keys,
    keyword_or,
    referenced,
    required_keys,
)

# References and unions can expand without bound, so the work is counted in schemas visited.
_MAX_WORK = 300_000
_BYTES_PER_WORK = 64
_WORK_PER_PATTERN_TEST = 10
_MAX_UNIONS = 48  # Of one value. llguidance reads JSON that is at most 128 levels deep.
# A value that is deeper, or that is costlier and comes again, is written as a definition.
_MAX_INLINE_DEPTH = 24
_MAX_REPEATED_WORK = 100

_UNIONS = ("anyOf", "oneOf")
_CONDITIONALS = ("if", "then", "else")
_DEPENDENCIES = ("dependentSchemas", "dependentRequired", "dependencies")
_OBJECT_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required")
_ARRAY_KEYWORDS = ("prefixItems", "items", "additionalItems")
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("required", "prefixItems", "allOf", *_UNIONS), list),
    "$ref": str,
}
_ANNOTATIONS = (
    *("$defs", "definitions", "$comment", "title", "description", "default", "examples"),
    *("id", "deprecated", "readOnly", "writeOnly", "x-guidance"),
)
# A conjunct with this key lists schemas that may not apply. It only lends their keys to the object.
_OPTIONAL = "optional schemas"


def merged(root: Json) -> Json:
    """Returns the schema with its objects closed, and with `anyOf` for `oneOf`."""
    return _Merger(root, closes=True).document()


def merged_openly(root: Json) -> Json:
    """Returns the schema with the meaning that it has for a validator."""
    return _Merger(root, closes=False).document()


class _Merger:
    """A value's conjuncts are the schemas that it must all match, in the order of their keys.

    Each is one union, or holds keywords that lead to no other schema for the same value.
    """

    def __init__(self, root: Json, closes: bool) -> None:
        self._root = root
        self._closes = closes
        self._work = 0
        self._depth = 0
        # These are keyed by identity, which is how a recursive schema finds its own definition.
        self._pieces: dict[int, list[tuple[bool, Any]]] = {}
        self._lendings: dict[tuple[int, ...], Json] = {}
        self._names: dict[tuple[int, ...], str] = {}
        self._costly: set[tuple[int, ...]] = set()  # Those still being written count too.
        self._undefined: list[tuple[str, list[Json]]] = []

    def document(self) -> Json:
        start, definitions = self._value([self._root]), {}
        while self._undefined:
            name, conjuncts = self._undefined.pop()
            definitions[name] = self._inline(conjuncts)
        return ({"$defs": definitions} if definitions else {}) | start

    def _value(self, given: list[Any], lenders: Sequence[Any] = ()) -> Json:
        """Writes the schema of a value that matches all `given`, and may have `lenders`' keys."""
        given = [each for each in given if each is not True]
        conjuncts = self._conjuncts(given)
        if lenders:
            lending = {_OPTIONAL: list(lenders)}
            conjuncts.append(self._lendings.setdefault(tuple(map(id, lenders)), lending))
        identity = tuple(map(id, conjuncts))
        is_shared = len(given) == 1 and self._is_reference(given[0]) and self._depth > 0
        if not (is_shared or identity in self._costly or self._depth > _MAX_INLINE_DEPTH):
            return self._inline(conjuncts)
        if identity not in self._names:
            self._names[identity] = f"value_{len(self._names)}"
            self._undefined.append((self._names[identity], conjuncts))
        return {"$ref": f"#/$defs/{self._names[identity]}"}

    def _inline(self, conjuncts: list[Json]) -> Json:
        identity = tuple(map(id, conjuncts))
        self._costly.add(identity)
        work_before = self._work
        schema = self._distributed(conjuncts, ())
        if self._work - work_before <= _MAX_REPEATED_WORK:
            self._costly.discard(identity)
        return schema

    def _is_reference(self, schema: Any) -> bool:
        pieces = self._pieces_of(schema)
        if len(pieces) != 1 or pieces[0][0]:
            return False
        return "$ref" in schema or self._is_reference(pieces[0][1])

    def _conjuncts(self, given: list[Any]) -> list[Json]:
        conjuncts, seen = [], set()
        pending = [(False, schema) for schema in reversed(given)]
        while pending:
            is_conjunct, schema = pending.pop()
            self._spend(1)
            if is_conjunct:
                conjuncts.append(schema)
            elif id(schema) not in seen:
                seen.add(id(schema))
                pending += reversed(self._pieces_of(schema))
        return conjuncts

    def _pieces_of(self, schema: Any) -> list[tuple[bool, Any]]:
        if id(schema) not in self._pieces:
            self._pieces[id(schema)] = list(_pieces(schema, self._root))
        return self._pieces[id(schema)]

    def _distributed(self, conjuncts: list[Json], decided: tuple[int, ...]) -> Json:
        """Merges each option of the first union with the other conjuncts."""
        self._spend(len(conjuncts))
        conjuncts = list({id(each): each for each in conjuncts if id(each) not in decided}.values())
        if NOTHING in conjuncts:
            return NOTHING
        unions = (index for index, each in enumerate(conjuncts) if each.keys() & _UNIONS)
        if (index := next(unions, None)) is None:
            self._depth += 1
            schema = self._joined(conjuncts)
            self._depth -= 1
            return schema
        if len(decided) >= _MAX_UNIONS:
            raise UnenforceableError(schema_support.TOO_LARGE)
        before, union, after = conjuncts[:index], conjuncts[index], conjuncts[index + 1 :]
        [(keyword, options)] = union.items()
        if keyword == "anyOf" and declared_keys(before + after):
            before.append({_OPTIONAL: options})  # An object may match several options at once.
        self._depth += 1
        written = []
        for option in options:
            # llguidance can tell the options of `oneOf` apart only if they are written out.
            if keyword == "anyOf" and len(conjuncts) == 1 and self._is_shared(option, options):
                written.append(self._value([option]))
            else:
                joined = before + self._conjuncts([option]) + after
                written.append(self._distributed(joined, (*decided, id(union))))
        self._depth -= 1
        return {"anyOf" if self._closes else keyword: written}

    def _is_shared(self, option: Any, options: list[Any]) -> bool:
        """Whether it is a reference that does not lead straight back to its own union."""
        if not self._is_reference(option):
            return False
        reached = list(applied([option], self._root, ("allOf", *_UNIONS)))
        self._spend(len(reached))
        return not any(isinstance(each, dict) and each.get("anyOf") is options for each in reached)

    def _joined(self, conjuncts: list[Json]) -> Json:
        structure: Json = {}
        if _may_be("object", conjuncts):
            structure |= self._object(conjuncts)
        if _may_be("array", conjuncts):
            structure |= self._array(conjuncts)
        merged_keywords = (*_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS, _OPTIONAL)
        rests = [{k: v for k, v in each.items() if k not in merged_keywords} for each in conjuncts]
        self._spend(len(msgspec.json.encode(rests)) // _BYTES_PER_WORK)
        own: Json = {}
        clashing = []
        for rest in rests:
            if any(key in own and repr(own[key]) != repr(value) for key, value in rest.items()):
                clashing.append(rest)
            else:
                own |= rest
        # llguidance reads a schema in parts, split at each `allOf`, `const` and `enum`.
        literals = {key: own.pop(key) for key in ("const", "enum") if key in own}
        return own | structure | literals | ({"allOf": clashing} if clashing else {})

    def _object(self, conjuncts: list[Json]) -> Json:
        parts = [each for each in conjuncts if _OPTIONAL not in each]
        required = required_keys(parts)
        keys = declared_keys(parts)
        is_literal = any(each.keys() & ("const", "enum") for each in parts)
        closes = self._closes and bool(keys) and not (is_literal or asks_for_other_keys(parts))
        keys, lent = self._with_lent_keys(conjuncts) if closes else (keys, {})
        keys |= required
        if len(keys) > schema_support.MAX_KEYS:
            raise UnenforceableError(schema_support.TOO_LARGE)
        properties = {}
        for key in keys:
            self._spend(len(parts))
            given = [schema for each in parts for schema in self._schemas_of_key(each, key)]
            if given or not lent.get(key):
                properties[key] = self._value(given)
            else:
                properties[key] = {"anyOf": [self._value([option]) for option in lent[key]]}
        schema: Json = {"properties": properties} if properties else {}
        if required:
            schema["required"] = list(required)
        return schema | self._other_keys(parts, list(keys), closes)

    def _with_lent_keys(
        self, conjuncts: list[Json]
    ) -> tuple[dict[str, None], dict[str, list[Any]]]:
        """Returns all keys in order, and the schemas that the lent ones have."""
        keys: dict[str, None] = {}
        lent: dict[str, list[Any]] = {}
        for each in conjuncts:
            keys |= declared_keys([each])
            found = applied(each.get(_OPTIONAL, []), self._root, ("allOf", *_UNIONS))
            lenders = [lender for lender in found if isinstance(lender, dict)]
            for lender in lenders:
                properties = keyword_or(lender, "properties", {})
                self._spend(1 + len(properties))
                for key, schema in properties.items():
                    lent.setdefault(key, []).append(schema)
            keys |= declared_keys(lenders) | required_keys(lenders)
        return keys, lent

    def _schemas_of_key(self, conjunct: Json, key: str) -> list[Any]:
        properties = conjunct.get("properties", {})
        schemas = [properties[key]] if key in properties else []
        is_additional = not schemas
        for pattern, schema in conjunct.get("patternProperties", {}).items():
            matches = self._matches(pattern, key)
            is_additional &= matches is False
            if matches:
                schemas.append(schema)
        if is_additional and "additionalProperties" in conjunct:
            schemas.append(conjunct["additionalProperties"])
        return schemas

    def _matches(self, pattern: str, key: str) -> bool | None:
        self._spend(_WORK_PER_PATTERN_TEST + len(pattern) // _BYTES_PER_WORK)
        return schema_support.key_matches(pattern, key)

    def _other_keys(self, parts: list[Json], keys: list[str], closes: bool) -> Json:
        """Writes the keywords for undeclared keys.

        llguidance offers a comma even if no key can follow it, so such keywords are left out.
        """
        others = [each.get("additionalProperties", True) for each in parts]
        is_closed = closes or any(other is False for other in others)
        given = [each.get("patternProperties", {}) for each in parts]
        offered = dict.fromkeys(pattern for each in given for pattern in each)
        patterns = {}
        for pattern in offered:
            taken = [key for key in keys if self._matches(pattern, key)]
            if not self._has_key_left(pattern, taken):
                continue
            schemas = [each.get(pattern, other) for each, other in zip(given, others, strict=True)]
            # llguidance applies this to the taken keys too, so it must allow their own keys.
            lenders = [
                own for key in taken for each in parts for own in self._schemas_of_key(each, key)
            ]
            patterns[pattern] = self._value(schemas, lenders)
        # A pattern that forbids its keys would also forbid the declared ones. Patterns that
        # overlap are all kept, so that llguidance refuses them.
        if is_closed and patterns and schema_support.are_disjoint(list(patterns)):
            patterns = {key: value for key, value in patterns.items() if value != NOTHING}
        if patterns and not is_closed:
            declared = {"properties": dict.fromkeys(keys, False)}
            rest = declared | {"patternProperties": dict.fromkeys(patterns, False)}
            is_closed = not schema_support.admits_a_key(rest)
        schema: Json = {"patternProperties": patterns} if patterns else {}
        if is_closed:
            schema["additionalProperties"] = False
        elif any(other is not True for other in others):
            schema["additionalProperties"] = self._value(others)
        return schema

    def _has_key_left(self, pattern: str, taken: list[str]) -> bool:
        alone = {"properties": dict.fromkeys(taken, False), "patternProperties": {pattern: True}}
        self._spend(_WORK_PER_PATTERN_TEST)
        return schema_support.admits_a_key(alone | {"additionalProperties": False})

    def _array(self, conjuncts: list[Json]) -> Json:
        layouts = [_layout(each) for each in conjuncts if each.keys() & _ARRAY_KEYWORDS]
        if not layouts:
            return {}
        prefix = [
            self._value([first[index] if index < len(first) else rest for first, rest in layouts])
            for index in range(max(len(first) for first, _ in layouts))
        ]
        items = {"items": self._value([rest for _, rest in layouts])}
        return {"prefixItems": prefix} | items if prefix else items

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise UnenforceableError(schema_support.TOO_LARGE)


def _pieces(schema: Any, root: Json) -> Iterator[tuple[bool, Any]]:
    """Yields a schema's own conjuncts with True, and the schemas that it includes with False."""
    if isinstance(schema, bool):
        if not schema:
            yield True, NOTHING
        return
    _refuse_malformed(schema)
    leading = ("$ref", "allOf", *_UNIONS, *_ANNOTATIONS, _OPTIONAL)
    own = {key: value for key, value in schema.items() if key not in leading}
    place = "properties" if "properties" in own else next(iter(own), None)
    for keyword, value in schema.items():
        if keyword == place:
            yield True, own
        elif keyword in _UNIONS:
            yield True, {keyword: value}
        elif keyword == "allOf":
            yield from ((False, each) for each in value)
        elif keyword == "$ref":
            if (target := referenced(schema, root)) is None:
                raise UnenforceableError(
                    f"the $ref {value} points at nothing in the schema, and is never fetched."
                )
            yield False, target
    if optional := _conditional_schemas(schema):
        yield True, {_OPTIONAL: optional}


def _conditional_schemas(schema: Json) -> list[Any]:
    found = [schema[keyword] for keyword in _CONDITIONALS if keyword in schema]
    for keyword in _DEPENDENCIES:
        for each in keyword_or(schema, keyword, {}).values():
            found.append({"required": each} if isinstance(each, list) else each)
    return found


def _refuse_malformed(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise UnenforceableError(f"a schema must be an object or a boolean, not {schema!r:.40}.")
    for keyword, kind in _KINDS.items():
        if keyword in schema and not isinstance(schema[keyword], kind):
            raise UnenforceableError(f"{keyword} cannot be {schema[keyword]!r:.40}.")


def _may_be(kind: str, conjuncts: list[Json]) -> bool:
    return all(kind in keyword_or(each, "type", [each.get("type", kind)]) for each in conjuncts)


def _layout(conjunct: Json) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and the schema of the rest."""
    if isinstance(items := conjunct.get("items", True), list):  # Draft 7 writes a tuple so.
        return items, conjunct.get("additionalItems", True)
    return conjunct.get("prefixItems", []), items
