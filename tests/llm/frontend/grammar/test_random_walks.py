"""Random walks through the grammars of generated schemas."""

import json
import random

import jsonschema
import numpy as np
import pytest

from llm.errors import RequestError
from llm.frontend.grammar.compiler import GrammarSource
from llm.frontend.grammar.validator import find_fault
from llm.frontend.request import Constraint, Tool
from llm.frontend.syntax.formats import TAGGED_JSON, ReplySyntax
from tests.llm.frontend.grammar.test_key_order import COMPILER, VOCABULARY

KEYS = ["a", "b", "size", 'é"']
PATTERNS = ["^size$", "^(a|b)$", "^a", ".?", "^[a-c]{1,2}$", "^b?$"]
SCALARS = [
    *(True, {"type": "null"}, {"type": "boolean"}, {"enum": [1, "a", None]}, {"const": {"a": 1}}),
    {"type": "integer", "minimum": -3, "maximum": 40},
    {"type": "integer", "multipleOf": 3},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": ["string", "integer"], "maxLength": 2},
    {"type": "string", "pattern": "^[ab]+$"},
    {"type": "string", "format": "date"},
    {"$ref": "#"},
    {"$ref": "#/$defs/shared"},
]
UNENFORCEABLE_SCALARS = [
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "pattern": r"^(?!a)[ab ]\b[ab ]$"},
    {"type": "string", "format": "path", "maxLength": 3},
    {"not": {"type": "null"}},
]
# Walks favour these characters, so that strings and containers end.
WEIGHTS = np.ones(257)
for text, weight in (('"', 150), ("]},", 25), ("ab[{", 12), (" \t\r\n", 0.2), ("\\", 0.01)):
    WEIGHTS[VOCABULARY.encode(text)] = weight


def generated(rng, depth, is_strict):
    def inner():
        return generated(rng, depth - 1, is_strict) if rng.random() < 0.97 else False

    def some(items, most=2):
        return rng.sample(items, rng.randint(1, most))

    def with_some(schema, exact, inexact):
        options = exact if is_strict else exact | inexact
        return schema | {k: make() for k, make in options.items() if rng.random() < 0.2}

    def an_object():
        exact = {
            "required": lambda: some(KEYS),
            "additionalProperties": lambda: rng.choice([False, False, inner()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
            rng.choice(["minProperties", "maxProperties", "title", "title"]): lambda: 1,
        }
        inexact = {
            "propertyNames": lambda: {"pattern": rng.choice(PATTERNS)},
            "dependentRequired": lambda: {"a": ["b"]},
            "if": lambda: {"required": ["a"]},
            "then": lambda: {"properties": {"size": inner()}, "required": ["size"]},
        }
        properties = {"properties": {key: inner() for key in some(KEYS)}}
        return with_some(
            {"type": "object"} | (properties if rng.random() < 0.8 else {}), exact, inexact
        )

    kind = rng.choice(["object"] * 3 + ["array", "allOf", "anyOf", "oneOf", "scalar"])
    if not depth or kind == "scalar":
        return rng.choice(SCALARS if is_strict else SCALARS + UNENFORCEABLE_SCALARS)
    if kind == "object":
        return an_object()
    if kind == "array":
        exact = {"prefixItems": lambda: [inner()], "minItems": lambda: 2, "maxItems": lambda: 2}
        inexact = {"uniqueItems": lambda: True, "contains": inner}
        return with_some({"type": "array", "items": inner()}, exact, inexact)
    options = [rng.choice([an_object, an_object, inner])() for _ in range(2)]
    return (an_object() if rng.random() < 0.3 else {}) | {kind: options}


def walk(branch, before, rng):
    """Returns the text of a random walk, or None if it is still going after many steps."""
    matcher, tokens = branch.matcher.deep_copy(), []
    assert matcher.consume_tokens(VOCABULARY.encode(before))
    for _ in range(150):
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        weights = WEIGHTS * np.unpackbits(mask, bitorder="little")[:257]
        text = VOCABULARY.tokenizer.decode(tokens)
        assert not matcher.is_error(), (text, matcher.get_error())
        [token] = rng.choices(range(257), weights)
        if token in VOCABULARY.end_tokens:
            return text
        tokens.append(token)
        assert matcher.consume_token(token), (text, matcher.get_error())
    return None


def source_of(schema, kind):
    if kind != "strict tool":
        constraint = Constraint("json", schema, "schema", is_strict=kind == "strict answer")
        return GrammarSource(ReplySyntax(), constraint), ""
    tools = (Tool("f", "", schema, strict=True),)
    syntax = ReplySyntax(calls=TAGGED_JSON, tools=tools, must_call=True)
    return GrammarSource(syntax, None), '<tool_call>\n{"name": "f", "arguments": '


def validity_of_walks(kind, seed):
    """Checks a few walks through one generated schema. Yields whether each result is valid."""
    rng = random.Random(f"{kind} {seed}")
    value, shared = (generated(rng, depth, kind != "answer") for depth in (2, 1))
    schema = {"type": "object", "properties": {"x": value}, "$defs": {"shared": shared}}
    source, before = source_of(schema, kind)
    grammar = COMPILER.compile(source).result()
    if isinstance(grammar, RequestError):
        assert kind != "answer" or "Unsatisfiable" in str(grammar), schema
        return
    [branch], dates = grammar.branches, jsonschema.FormatChecker(["date"])
    oracle = jsonschema.Draft202012Validator(schema, format_checker=dates)
    for text in filter(None, [walk(branch, before, rng) for _ in range(6)]):
        written, _ = json.JSONDecoder().raw_decode(text)  # A call goes on after its arguments.
        try:
            is_valid = oracle.is_valid(written)
        except RecursionError:  # The schema refers to itself for the same value.
            return
        passes = not grammar.is_approximate or find_fault(schema, text) is None
        assert passes == is_valid, (schema, text)
        yield is_valid


@pytest.mark.parametrize("kind", ["answer", "strict answer", "strict tool"])
def test_no_walk_meets_a_dead_end_or_passes_while_invalid(kind):
    results = [is_valid for seed in range(80) for is_valid in validity_of_walks(kind, seed)]
    assert results.count(True) > 160
    assert False in results or kind != "answer"


ODD_KEYWORDS = [
    *("type", "properties", "patternProperties", "additionalProperties", "required", "items"),
    *("prefixItems", "additionalItems", "allOf", "anyOf", "oneOf", "$ref", "$id", "$anchor"),
    *("$defs", "const", "enum", "format", "pattern", "minimum", "exclusiveMinimum", "multipleOf"),
    *("minProperties", "maxItems", "propertyNames", "if", "dependencies", "nullable"),
]
ODD_VALUES = [
    *(None, True, False, -1, 0.5, 2**63, -1e300, "", "(", "#", "#/properties", "http://["),
    *([], [[]], [{}], ["a", 1], {}, {"(": 1}, {"a": []}, {"enum": [{}], "pattern": 1}),
]


def malformed(schema, rng):
    if isinstance(schema, list):
        return [malformed(each, rng) for each in schema]
    if not isinstance(schema, dict):
        return schema
    odd = {rng.choice(ODD_KEYWORDS): rng.choice(ODD_VALUES)} if rng.random() < 0.3 else {}
    return {key: malformed(value, rng) for key, value in schema.items()} | odd


def is_refused_when_malformed(seed):
    rng = random.Random(seed)
    schema = malformed({"properties": {"x": generated(rng, 1, is_strict=False)}}, rng)
    source, _ = source_of(schema, rng.choice(["answer", "answer", "strict tool"]))
    grammar = COMPILER.compile(source).result()
    assert "panic" not in str(grammar), schema
    return isinstance(grammar, RequestError)


def test_a_malformed_schema_is_compiled_or_refused_and_raises_nothing():
    assert set(map(is_refused_when_malformed, range(300))) == {True, False}
