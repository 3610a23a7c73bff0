"""Writes the grammar of a non-strict tool's arguments, whose keys may come in any order.

llguidance's JSON Schema compiler fixes the order of an object's keys. A model that wants another
order then loses arguments. So objects, and the arrays and unions that hold them, are written here
as Lark rules. The values inside them, called leaves, are still compiled by llguidance.
"""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from llm.frontend.grammar import schemas
from llm.frontend.grammar.schemas import Json, keyword_or

# An object's rule remembers which keys have come in llguidance's 64-bit rule parameter, and only
# the states that a reply reaches are built. Further keys may repeat or be missing.
MAX_TRACKED_KEYS = 64
# References and unions can expand without bound. Past these limits, only a value's type is held.
_MAX_DEPTH = 64
_MAX_CONJUNCTS = 64
_MAX_EXPANSION = 32  # The grammar's characters for each character of the schema.
_FREE_CHARACTERS = 512  # Added to the schema's size, since a small one may expand more.

_OBJECT_KEYWORDS = (
    *("properties", "required", "additionalProperties", "patternProperties"),
    *("unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"),
)
_ARRAY_KEYWORDS = ("items", "prefixItems", "additionalItems", "minItems", "maxItems")
_SCALAR_KEYWORDS = (
    *("type", "const", "enum", "format", "pattern", "minLength", "maxLength"),
    *schemas.BOUNDS,
)
_KEYWORDS = frozenset((*_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS, *_SCALAR_KEYWORDS))
_CONDITIONALS = ("then", "else", "dependentSchemas", "dependencies")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NOTHING: Json = {"anyOf": []}  # What the schema `false` means.


def any_order_grammar(schema: Json, leaves: dict[bytes, Json | None]) -> str:
    """Returns Lark. `leaves` caches the checked leaves, which a request's tools mostly share."""
    return _GrammarWriter(schemas.normalized(schema), leaves).lark()


class _GrammarWriter:
    """Its methods return a rule's name or body, or None if no value can match.

    A value's conjuncts are the schemas that it must all match, with `$ref` and `allOf` expanded.
    Each holds either only `anyOf`, or only keywords of `_KEYWORDS`.
    """

    def __init__(self, root: Json, leaves: dict[bytes, Json | None]) -> None:
        self._root = root
        self._leaves = leaves
        self._budget = _MAX_EXPANSION * (len(msgspec.json.encode(root)) + _FREE_CHARACTERS)
        self._depth = 0
        self._lines: list[str] = []
        self._leaf_rules: dict[bytes, str] = {}
        # These are keyed by identity, which is how a recursive schema finds its own rule.
        self._value_rules: dict[frozenset[int], str | None] = {}
        self._own_conjuncts: dict[int, list[Json]] = {}

    def lark(self) -> str:
        start = self._value([self._root]) or self._leaf({"type": "object"})
        space = ['%llguidance {"ignore_once": true}', f"%ignore /{schemas.WHITESPACE}/"]
        return "\n".join([*space, f"start: {start}", *self._lines])

    def _value(
        self, given: list[Any], decided: tuple[Json, ...] = (), unions: tuple[int, ...] = ()
    ) -> str | None:
        """Writes the rule for a value that matches the `given` schemas and `decided` conjuncts.

        `unions` identifies the unions of this same value from which an option has been taken.
        """
        if self._budget < 0 or self._depth > _MAX_DEPTH:
            return self._unconstrained(decided)
        conjuncts = list({id(c): c for c in (*decided, *self._conjuncts(given))}.values())
        # A union that leads back to itself would be a rule that no text completes.
        conjuncts = [each for each in conjuncts if id(each) not in unions]
        key = frozenset(map(id, conjuncts))
        if key in self._value_rules:
            return self._value_rules[key]
        if len(conjuncts) > _MAX_CONJUNCTS:
            return self._unconstrained(conjuncts)
        name = self._value_rules[key] = f"value_{len(self._value_rules)}"
        self._depth += 1
        body = " | ".join(filter(None, self._alternatives(conjuncts, unions)))
        self._depth -= 1
        # A recursive schema may have used the name already, so it is defined in any case.
        self._add(f"{name}: {body or self._leaf({})}")
        if not body:
            self._value_rules[key] = None
        return self._value_rules[key]

    def _unconstrained(self, conjuncts: Sequence[Json]) -> str | None:
        """Keeps only the value's type, so that the arguments are still an object."""
        return self._leaf({"type": _types(conjuncts)})

    def _conjuncts(self, given: list[Any]) -> list[Json]:
        conjuncts: list[Json] = []
        for schema in schemas.applied(given, self._root, ("allOf",)):
            self._budget -= 1
            if id(schema) not in self._own_conjuncts:
                self._own_conjuncts[id(schema)] = _split(schema, self._root)
            conjuncts += self._own_conjuncts[id(schema)]
        return conjuncts

    def _alternatives(self, conjuncts: list[Json], unions: tuple[int, ...]) -> list[str | None]:
        if union := next((each for each in conjuncts if "anyOf" in each), None):
            rest = tuple(each for each in conjuncts if each is not union)
            return [self._value([option], rest, (*unions, id(union))) for option in union["anyOf"]]
        text = msgspec.json.encode(conjuncts)
        self._budget -= len(text) // _MAX_EXPANSION
        if not any(word in text for word in (b'"properties"', b'"required"', b'"$ref"')):
            return [self._leaf(_all_of(conjuncts))]
        scalars = [{k: v for k, v in each.items() if k in _SCALAR_KEYWORDS} for each in conjuncts]
        if any("const" in each or "enum" in each for each in conjuncts):
            return [self._leaf(_all_of(scalars))]
        types = _types(conjuncts)
        others = [kind for kind in types if kind not in ("object", "array")]
        return [
            self._object(conjuncts) if "object" in types else None,
            self._array(conjuncts) if "array" in types else None,
            self._leaf(_all_of([*scalars, {"type": others}])) if others else None,
        ]

    def _object(self, conjuncts: list[Json]) -> str | None:
        required = schemas.required_keys(conjuncts)
        declared = schemas.declared_keys(conjuncts)
        members = []
        for key in dict.fromkeys([*required, *declared]):  # Required keys are tracked first.
            if value := self._value([_schema_of_key(each, key) for each in conjuncts]):
                members.append(f'{_key_literal(key)} ":" {value}')
            elif key in required:
                return None
        untracked = members[MAX_TRACKED_KEYS:]
        untracked += self._undeclared_members(conjuncts, [*required, *declared])
        fewest = max(_counts(conjuncts, "minProperties"), default=0)
        most = min(_counts(conjuncts, "maxProperties"), default=None)
        empty = "" if required or fewest else ' | "{" "}"'
        if not members:
            member = f"({' | '.join(untracked)})"
            return f'"{{" {member} ("," {member})* "}}"{empty}' if untracked else '"{" "}"'
        tracked = members[:MAX_TRACKED_KEYS]
        name = self._members(tracked, untracked, min(len(required), len(tracked)), fewest, most)
        return f'"{{" {name}::0x0 "}}"{empty}'

    def _members(
        self, tracked: list[str], untracked: list[str], required: int, fewest: int, most: int | None
    ) -> str:
        """Writes the rule for one or more members. Bit i says that `tracked[i]` has come.

        The first `required` of them must come. `fewest` and `most` bound the number of members,
        and are enforced only if all members are tracked.
        """
        name, count = f"members_{len(self._lines)}", len(tracked)
        if untracked or most is None or not max(fewest, required, 1) <= most <= count:
            most = count
        options = []
        for bit, member in enumerate(tracked):
            is_allowed = f"bit_clear({bit})"
            if bit >= required and most < count:  # Optional keys leave room for the required.
                has_room = f"bit_count_lt([{required}:{count}], {most - required})"
                is_allowed = f"and({is_allowed}, {has_room})"
            options.append(f"{member} after_{name}::set_bit({bit}) %if {is_allowed}")
        options += (f"{member} after_{name}::_" for member in untracked)
        may_end = f"is_ones([0:{required}])" if required else "true"
        if required < fewest <= count and not untracked:
            may_end = f"and({may_end}, bit_count_ge(_, {fewest}))"
        # A comma is allowed only while some key can follow it.
        may_go_on = "true" if untracked else f"bit_count_lt(_, {most})"
        self._add(f"{name}::_: {' | '.join(options)}")
        self._add(f'after_{name}::_: "" %if {may_end} | "," {name}::_ %if {may_go_on}')
        return name

    def _undeclared_members(self, conjuncts: list[Json], declared: list[str]) -> list[str]:
        members = []
        for each in conjuncts:
            for pattern, schema in keyword_or(each, "patternProperties", {}).items():
                key = self._leaf({"type": "string", "pattern": pattern})
                if key and (value := self._value([schema])):
                    members.append(f'{key} ":" {value}')
        if schemas.declared_keys(conjuncts) and not schemas.asks_for_other_keys(conjuncts):
            return members
        if value := self._value([each.get("additionalProperties") for each in conjuncts]):
            key = f"OTHER_KEY_{len(self._lines)}"
            taken = f" & ~({' | '.join(map(_key_literal, declared))})" if declared else ""
            self._add(rf'{key}: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*"/{taken}')
            members.append(f'{key} ":" {value}')
        return members

    def _array(self, conjuncts: list[Json]) -> str | None:
        fewest = max(_counts(conjuncts, "minItems"), default=0)
        most = min(_counts(conjuncts, "maxItems"), default=None)
        layouts = [_item_schemas(each) for each in conjuncts]
        prefix_length = max(len(prefix) for prefix, _ in layouts)
        items: list[str] = []
        for index in range(max(prefix_length, 1) + 1):
            given = [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            if index == most or not (item := self._value(given)):
                most = index
                break
            items.append(item)
        if most is not None and fewest > most:
            return None
        tail = ""
        if most != len(items):
            repeated = items.pop()  # It stands for every item after the prefix.
            limit = "" if most is None else most - len(items)
            tail = f'("," {repeated}){{{max(fewest - len(items), 0)},{limit}}}'
        for index, item in reversed(list(enumerate(items))):
            name, comma = f"items_{len(self._lines)}", '","' if index else ""
            self._add(f"{name}: {comma} {item} {tail}")
            tail = name if index < fewest else f"{name}?"
        return f'"[" {tail} "]"'

    def _leaf(self, schema: Json) -> str | None:
        text = msgspec.json.encode(schema)
        if text not in self._leaves:
            self._leaves[text] = schemas.lenient(schema)
        if (checked := self._leaves[text]) is None:
            return None
        if text not in self._leaf_rules:
            name = self._leaf_rules[text] = f"leaf_{len(self._leaf_rules)}"
            self._add(f"{name}: %json {json.dumps(checked)}")
        return self._leaf_rules[text]

    def _add(self, line: str) -> None:
        self._budget -= len(line)
        self._lines.append(line)


def _split(schema: Json | bool, root: Json) -> list[Json]:
    """Returns a schema's own conjuncts, without annotations. `oneOf` is read as `anyOf`."""
    if isinstance(schema, bool):
        return [] if schema else [_NOTHING]
    own = {key: value for key, value in schema.items() if key in _KEYWORDS}
    is_dangling = "$ref" in schema and schemas.referenced(schema, root) is None
    if is_dangling or schema.keys() & _CONDITIONALS:  # The skipped part may declare keys.
        own.setdefault("additionalProperties", True)
    unions = (keyword_or(schema, keyword, []) for keyword in ("anyOf", "oneOf"))
    return [*([own] if own else []), *({"anyOf": options} for options in unions if options)]


def _all_of(conjuncts: list[Json]) -> Json:
    conjuncts = [each for each in conjuncts if each]
    return {"allOf": conjuncts} if len(conjuncts) > 1 else next(iter(conjuncts), {})


def _types(conjuncts: Sequence[Json]) -> list[str]:
    """Returns the types that all conjuncts allow. A `type` that names no JSON type is skipped."""
    types = list(_TYPES)
    for each in conjuncts:
        named = keyword_or(each, "type", [each.get("type")])
        if any(kind in named for kind in _TYPES):
            named = [*named, "integer"] if "number" in named else named
            types = [kind for kind in types if kind in named]
    return types


def _schema_of_key(conjunct: Json, key: str) -> Any:
    other = None if "patternProperties" in conjunct else conjunct.get("additionalProperties")
    return keyword_or(conjunct, "properties", {}).get(key, other)


def _item_schemas(conjunct: Json) -> tuple[list[Any], Any]:
    """Returns the schemas of an array's first items, and the schema of the rest."""
    if isinstance(items := conjunct.get("items"), list):  # This is how draft 7 writes a tuple.
        return items, conjunct.get("additionalItems")
    return keyword_or(conjunct, "prefixItems", []), items


def _counts(conjuncts: list[Json], keyword: str) -> list[int]:
    counts = (each.get(keyword) for each in conjuncts)
    return [count for count in counts if type(count) is int and 0 <= count < 2**31 - 1]


def _key_literal(key: str) -> str:
    """Quotes the key once for JSON, and again for Lark."""
    quoted = json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False)
    return quoted.replace("\x7f", r"\u007f")  # Lark takes no raw DEL.
