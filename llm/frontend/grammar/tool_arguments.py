"""Writes the grammar of a tool's arguments, in any notation and with its keys in any order.

llguidance's JSON Schema compiler knows only JSON, and fixes the order of an object's keys. A model
that wants another order then loses arguments. So objects, and the arrays and unions that hold them,
are written here as Lark rules. Where it can, llguidance still compiles the values inside, called
leaves.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from llm.frontend.grammar import schemas
from llm.frontend.grammar.conjuncts import (
    SCALAR_KEYWORDS,
    all_of,
    allowed_types,
    allowed_values,
    counts,
    item_schemas,
    own_conjuncts,
    schema_of_key,
    schema_of_value,
    type_of,
)
from llm.frontend.grammar.members import Members
from llm.frontend.grammar.notations import ArgumentsNotation, LiteralNotation, Notation
from llm.frontend.grammar.schema_support import compile_error
from llm.frontend.grammar.schema_tree import (
    Json,
    UnenforceableError,
    applied,
    asks_for_other_keys,
    declared_keys,
    keyword_or,
    required_keys,
)
from llm.frontend.grammar.string_rules import StringRule, string_rule
from llm.frontend.syntax.formats import ParameterFormat, ParameterKinds, ValueKinds

# References and unions can expand without bound. Past these limits, only a value's type is held.
_MAX_DEPTH = 64
_MAX_CONJUNCTS = 64
_MAX_EXPANSION = 32  # The grammar's characters for each character of the schema.
_FREE_CHARACTERS = 2048  # Added to the schema's size, since a small one may expand more.
_WORDS = ((True, "/[Tt]rue/"), (False, "/[Ff]alse/"), (None, "/null|None/"))


@dataclass
class ArgumentGrammars:
    """Writes the grammars of one request's tools. `markup` is None for JSON."""

    markup: ParameterFormat | None
    tokens: Mapping[str, int]
    # The leaves that have been checked, which the tools mostly share.
    leaves: dict[bytes, Json | None] = field(default_factory=dict)

    def grammar(self, schema: Json, is_strict: bool) -> tuple[Json, ParameterKinds]:
        schema = schemas.strict(schema) if is_strict else schemas.normalized(schema)
        if is_strict and not self.markup:
            return {"json_schema": schema}, {}
        if is_strict and (error := compile_error(schema)):
            raise UnenforceableError(error)
        writer = _GrammarWriter(self, schema, is_strict)
        return {"lark_grammar": writer.lark()}, writer.parameter_kinds


class _GrammarWriter:
    """Its methods return a rule's name or body, or None if no value can match."""

    def __init__(self, shared: ArgumentGrammars, root: Json, is_strict: bool) -> None:
        self._shared = shared
        self._root = root
        self._is_strict = is_strict
        self._budget = _MAX_EXPANSION * (len(msgspec.json.encode(root)) + _FREE_CHARACTERS)
        self._depth = 0
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # Of each leaf and lexeme, by its definition.
        # These are keyed by identity, which is how a recursive schema finds its own rule.
        self._value_rules: dict[tuple[Notation, frozenset[int]], str | None] = {}
        self._own_conjuncts: dict[int, tuple[Any, list[Json]]] = {}
        self._any_of_types: dict[tuple[str, ...], Json] = {}
        self._kinds: dict[str | None, ValueKinds] = {}  # Of each rule and alternative of literals.
        self.parameter_kinds: ParameterKinds = {None: ValueKinds()}

    def lark(self) -> str:
        markup, tokens = self._shared.markup, self._shared.tokens
        notation = (
            ArgumentsNotation(self._lexeme, markup, tokens) if markup else Notation(self._lexeme)
        )
        start = self._value([self._root], notation) or self._any([{"type": "object"}], notation)
        space = ['%llguidance {"ignore_once": true}', f"%ignore /{schemas.WHITESPACE}/"]
        return "\n".join([*([] if markup else space), f"start: {start}", *self._lines])

    def _value(
        self,
        given: list[Any],
        notation: Notation,
        decided: tuple[Json, ...] = (),
        unions: tuple[int, ...] = (),
    ) -> str | None:
        """Writes the rule for a value that matches the `given` schemas and `decided` conjuncts.

        `unions` identifies the unions of this same value from which an option has been taken.
        """
        if self._budget < 0 or self._depth > _MAX_DEPTH:
            return self._any(decided, notation)
        conjuncts = list({id(c): c for c in (*decided, *self._conjuncts(given))}.values())
        # A union that leads back to itself would be a rule that no text completes.
        conjuncts = [each for each in conjuncts if id(each) not in unions]
        if len(conjuncts) > _MAX_CONJUNCTS:
            return self._any(conjuncts, notation)
        return self._rule(conjuncts, notation, unions)

    def _any(self, conjuncts: Sequence[Json], notation: Notation) -> str | None:
        """Keeps only the value's type, so that the arguments are still an object."""
        self._refuse_if_strict("the schema expands too far")
        types = tuple(allowed_types(conjuncts))
        if not types:
            return None
        return self._rule([self._any_of_types.setdefault(types, {"type": [*types]})], notation, ())

    def _rule(
        self, conjuncts: list[Json], notation: Notation, unions: tuple[int, ...]
    ) -> str | None:
        key = (notation, frozenset(map(id, conjuncts)))
        if key in self._value_rules:
            return self._value_rules[key]
        name = self._value_rules[key] = f"value_{len(self._value_rules)}"
        self._depth += 1
        alternatives = self._alternatives(conjuncts, notation, unions)
        self._depth -= 1
        body, self._kinds[name] = " | ".join(filter(None, alternatives)), self._joined(alternatives)
        # A recursive schema may have used the name already, so it is defined in any case.
        self._add(f"{name}: {body or self._rule([], notation, ())}")
        if not body:
            self._value_rules[key] = None
        return self._value_rules[key]

    def _conjuncts(self, given: list[Any]) -> list[Json]:
        conjuncts: list[Json] = []
        for schema in applied(given, self._root, ("allOf",)):
            self._budget -= 1
            if id(schema) not in self._own_conjuncts:  # Keeping the schema keeps its id its own.
                self._own_conjuncts[id(schema)] = schema, own_conjuncts(schema, self._root)
            conjuncts += self._own_conjuncts[id(schema)][1]
        return conjuncts

    def _alternatives(
        self, conjuncts: list[Json], notation: Notation, unions: tuple[int, ...]
    ) -> list[str | None]:
        if union := next((each for each in conjuncts if "anyOf" in each), None):
            rest, taken = (
                tuple(each for each in conjuncts if each is not union),
                (*unions, id(union)),
            )
            return [self._value([option], notation, rest, taken) for option in union["anyOf"]]
        text = msgspec.json.encode(conjuncts)
        self._budget -= len(text) // _MAX_EXPANSION
        scalars = [{k: v for k, v in each.items() if k in SCALAR_KEYWORDS} for each in conjuncts]
        types = allowed_types(conjuncts)
        if isinstance(notation, LiteralNotation):
            return self._literals(conjuncts, scalars, notation)
        if not any(word in text for word in (b'"properties"', b'"required"', b'"$ref"')):
            return [self._leaf(all_of(conjuncts))]
        if any("const" in each or "enum" in each for each in conjuncts):
            return [self._leaf(all_of(scalars))]
        others = [kind for kind in types if kind not in ("object", "array")]
        leaf = self._leaf(all_of([*scalars, {"type": others}])) if others else None
        return [*self._containers(conjuncts, notation), leaf]

    def _containers(self, conjuncts: list[Json], notation: Notation) -> list[str | None]:
        types = allowed_types(conjuncts)
        return [
            self._object(conjuncts, notation) if "object" in types else None,
            self._array(conjuncts, notation) if "array" in types else None,
        ]

    def _literals(
        self, conjuncts: list[Json], scalars: list[Json], notation: LiteralNotation
    ) -> list[str | None]:
        types, values = allowed_types(conjuncts), allowed_values(conjuncts)
        plain = self._containers(conjuncts, notation) if values is None else []
        numeric = [kind for kind in types if kind in ("number", "integer")]
        if numeric and values is None:
            plain.append(self._leaf(all_of([*scalars, {"type": numeric}])))
        plain += (f'"{each}"' for each in values or () if type(each) in (int, float))
        for value, word in _WORDS:
            is_listed = values is None or any(each is value for each in values)
            if is_listed and ("null" if value is None else "boolean") in types:
                plain.append(word)
        body = " | ".join(filter(None, plain))
        others = frozenset(types if values is None else map(type_of, values)) - {"string"}
        kinds = {body and notation.enclosed(body, "string" in types): ValueKinds(others)}
        if "string" in types and (rule := string_rule(scalars, values, self._is_strict)):
            string = ValueKinds(frozenset({"string"}), frozenset(rule.options or ()))
            kinds[notation.string(rule)] = string
            if rule.patterns and notation.takes_json_strings:  # Only JSON's can have escapes.
                leaf = self._leaf(all_of([*scalars, {"type": "string"}]))
                kinds[(leaf and notation.enclosed(leaf, may_be_string=True)) or ""] = string
        for alternative in filter(None, kinds):
            self._kinds[alternative] = kinds[alternative] | self._joined([alternative])
        containers = (each for each in values or () if isinstance(each, dict | list))
        return [*kinds, *(self._value([schema_of_value(each)], notation) for each in containers)]

    def _joined(self, alternatives: Iterable[str | None]) -> ValueKinds:
        found = (self._kinds[each] for each in alternatives if each in self._kinds)
        return reduce(or_, found, ValueKinds())

    def _note_parameters(self, declared: dict[str, str], undeclared: list[str]) -> None:
        """Takes the rules of one option of the arguments. A key may be undeclared in another."""
        known, other = self.parameter_kinds, self._joined(undeclared)
        for key in declared:
            known[key] = known.get(key, known[None]) | self._joined([declared[key]])
        for each in known.keys() - declared.keys() if other.types else ():
            known[each] |= other

    def _object(self, conjuncts: list[Json], notation: Notation) -> str | None:
        required = required_keys(conjuncts)
        keys = declared_keys(conjuncts) | required
        declared = {}
        for key in keys:
            if value := self._value([schema_of_key(c, key) for c in conjuncts], notation.inner):
                declared[key] = value
            elif key in required:
                return None
        undeclared = self._undeclared_members(conjuncts, list(keys), notation)
        if isinstance(notation, ArgumentsNotation):
            self._note_parameters(declared, [value for _, value in undeclared])
        opener, comma, closer, empty = notation.object
        members = Members(
            declared=[
                (f"{notation.key(k)} {value}", k in required) for k, value in declared.items()
            ],
            undeclared=[f"{key} {value}" for key, value in undeclared],
            name=f"members_{len(self._lines)}",
            comma=comma,
            fewest=max(counts(conjuncts, "minProperties"), default=0),
            most=min(counts(conjuncts, "maxProperties"), default=None),
        )
        if not members.declared and not members.undeclared:
            return empty
        if members.needs_counting:
            self._refuse_if_strict("minProperties or maxProperties limits the keys")
        name, rules = members.in_order() if self._is_strict else members.in_any_order()
        for rule in rules:
            self._add(rule)
        return f"{opener} {name} {closer}" + ("" if required or members.fewest else f" | {empty}")

    def _undeclared_members(
        self, conjuncts: list[Json], declared: list[str], notation: Notation
    ) -> list[tuple[str, str]]:
        members = []
        for each in conjuncts:
            for pattern, schema in keyword_or(each, "patternProperties", {}).items():
                self._refuse_if_strict("it has patternProperties")
                key = self._key_matching(pattern, declared, notation)
                if key and (value := self._value([schema], notation.inner)):
                    members.append((key, value))
        if declared_keys(conjuncts) and not asks_for_other_keys(conjuncts):
            return members
        given = [each.get("additionalProperties") for each in conjuncts]
        if value := self._value(given, notation.inner):
            members.append((notation.other_key(declared), value))
        return members

    def _key_matching(self, pattern: str, declared: list[str], notation: Notation) -> str | None:
        schema = {"type": "string", "pattern": pattern}
        if isinstance(notation, LiteralNotation):
            return notation.other_key(declared, string_rule([schema], None, False) or StringRule())
        leaf = self._leaf(schema)
        return leaf and f'{leaf} ":"'

    def _array(self, conjuncts: list[Json], notation: Notation) -> str | None:
        fewest = max(counts(conjuncts, "minItems"), default=0)
        most = min(counts(conjuncts, "maxItems"), default=None)
        layouts = [item_schemas(each) for each in conjuncts]
        prefix_length = max((len(prefix) for prefix, _ in layouts), default=0)
        items: list[str] = []
        for index in range(max(prefix_length, 1) + 1):
            given = [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            if index == most or not (item := self._value(given, notation.inner)):
                most = index
                break
            items.append(item)
        if most is not None and fewest > most:
            return None
        opener, comma, closer, _ = notation.array
        tail = ""
        if most != len(items):
            repeated = items.pop()  # It stands for every item after the prefix.
            limit = "" if most is None else most - len(items)
            tail = f"({comma} {repeated}){{{max(fewest - len(items), 0)},{limit}}}"
        for index, item in reversed(list(enumerate(items))):
            name = f"items_{len(self._lines)}"
            self._add(f"{name}: {comma if index else ''} {item} {tail}")
            tail = name if index < fewest else f"{name}?"
        return f"{opener} {tail} {closer}"

    def _leaf(self, schema: Json) -> str | None:
        leaves, text = self._shared.leaves, msgspec.json.encode(schema)
        if text not in leaves:
            leaves[text] = schemas.lenient(schema)
        if (checked := leaves[text]) is None:
            return None
        if self._shared.markup:  # A leaf must ignore the same space as the grammar around it.
            checked = checked | {"x-guidance": {"whitespace_flexible": False, "lenient": True}}
        return self._named("leaf", f"%json {json.dumps(checked)}")

    def _lexeme(self, definition: str) -> str:
        return self._named("LEXEME", definition)

    def _named(self, prefix: str, definition: str) -> str:
        if definition not in self._names:
            name = self._names[definition] = f"{prefix}_{len(self._names)}"
            self._add(f"{name}: {definition}")
        return self._names[definition]

    def _add(self, line: str) -> None:
        self._budget -= len(line)
        self._lines.append(line)

    def _refuse_if_strict(self, reason: str) -> None:
        if self._is_strict:
            raise UnenforceableError(f"this model's calls are not JSON, and {reason}")
