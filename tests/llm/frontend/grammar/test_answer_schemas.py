"""What the grammar of a schema admits where llguidance alone would refuse it, or get it wrong."""

import calendar

import pytest

from llm.errors import RequestError
from llm.frontend.grammar.compiler import GrammarSource
from llm.frontend.grammar.guide import Guide
from llm.frontend.grammar.schema_support import MAX_KEYS
from llm.frontend.grammar.string_formats import has_format
from llm.frontend.request import Constraint
from llm.frontend.syntax.formats import ReplySyntax
from llm.frontend.text.reply_parser import ReplyParser
from tests.llm.frontend.grammar.test_key_order import COMPILER, VOCABULARY, Checker, holding

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CLOSED_TO_B = {"type": "object", "patternProperties": {"b": {}}, "additionalProperties": False}
DATE = STRING | {"format": "date"}


def compiled(value, is_strict=False, kind="json"):
    constraint = Constraint(kind, value, "schema", is_strict)
    return COMPILER.compile(GrammarSource(ReplySyntax(), constraint)).result()


def with_keys(*keys, **schemas):
    return {"type": "object", "properties": dict.fromkeys(keys, INTEGER) | schemas}


@pytest.mark.parametrize(
    ("schema", "admitted", "excluded"),
    [
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63}, 1234567890123456789, 2**63 + 1),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63}, -5, -(2**63) - 1),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, 1.5, -1),
        (STRING | {"pattern": r"^\b[a-c]+\b$"}, "abc", "abd"),
        (STRING | {"pattern": r"^(?!(ab)|[)])(?=a)[a-c]+$"}, "ac", "d"),
        (STRING | {"pattern": r"^(a)\1$", "maxLength": 2}, "aa", "aaa"),
        (STRING | {"maxLength": 2**63 - 1}, "a", 1),
        ({"propertyNames": {"enum": ["a-b", "c d"]}}, {"c d": 1, "a-b": 2}, {"e": 1}),
        ({"propertyNames": {"pattern": "^k"}, "additionalProperties": INTEGER}, {"k": 1}, {"a": 1}),
        ({"items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a"),
        ({"oneOf": [with_keys("a"), with_keys("b") | {"required": ["b"]}]}, {"a": 1}, {"c": 1}),
        (INTEGER | {"not": {"const": 3}}, 4, "a"),
        (with_keys("a", "b", "c") | {"minProperties": 2}, {"a": 1, "c": 3}, {"c": 3, "a": 1}),
        ({"allOf": [{"patternProperties": {"a": INTEGER}}, CLOSED_TO_B]}, {"ab": 1}, "s"),
        (with_keys("a") | {"if": {}, "then": with_keys("b")}, {"a": 1, "b": 2}, {"b": "2"}),
        (with_keys("a") | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"c": 3}),
        (with_keys("a") | {"patternProperties": {r"\bb": INTEGER}}, {"a": 1, "b": 2}, {"a": "1"}),
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_enforced_is_approximated_unless_strict(schema, admitted, excluded):
    answer = Checker(holding(schema), kind="answer")
    assert answer.admits({"x": admitted})
    assert not answer.admits({"x": excluded})
    assert compiled(holding(schema)).is_approximate
    assert isinstance(compiled(holding(schema), is_strict=True), RequestError)


@pytest.mark.parametrize("name", ["path", "uuid4", "base64", "date"])
def test_a_format_that_only_annotates_or_is_enforced_needs_no_validation(name):
    assert not compiled(holding(STRING | {"format": name})).is_approximate


@pytest.mark.parametrize("kind", ["tool", "strict", "answer"])
@pytest.mark.parametrize(
    ("schema", "time"),
    [
        (DATE, ""),
        (DATE | {"pattern": "-02-"}, ""),
        (STRING | {"format": "date-time"}, "T10:00:00Z"),
    ],
)
def test_only_dates_that_exist_are_admitted(kind, schema, time):
    checker = Checker(holding(schema), kind=kind)
    for year in (1900, 2000, 2023, 2024):
        assert checker.admits({"x": f"{year}-02-28{time}"})
        assert checker.admits({"x": f"{year}-02-29{time}"}) == calendar.isleap(year)


def test_dates_agree_with_the_calendar():
    for year in range(10_000):
        assert has_format(f"{year:04}-02-29", "date") == (year > 0 and calendar.isleap(year))
    for month in range(14):
        days = calendar.monthrange(2023, month)[1] if 1 <= month <= 12 else 0
        for day in range(33):
            assert has_format(f"2023-{month:02}-{day:02}", "date") == (1 <= day <= days)
    assert has_format("2016-12-31T23:59:60Z", "date-time")
    assert not has_format("2016-12-31T10:00:60Z", "date-time")


@pytest.mark.parametrize("kind", ["strict", "answer"])
def test_no_comma_is_offered_when_a_pattern_has_no_key_left(kind):
    pattern = {"patternProperties": {"^size$": {"minimum": 5}}, "additionalProperties": False}
    for schema in (with_keys("size") | pattern, {"allOf": [pattern, with_keys("size")]}):
        checker = Checker(schema, kind=kind)
        assert checker.admits({"size": 7})
        assert not checker.admits({"size": 4})
        assert not checker.may_begin('{"size": 7,')


def test_a_dead_end_is_the_requests_fault():
    guide = Guide(compiled('start: "a" NONE\nNONE: /b+/ & /b*c/', kind="grammar"))

    def follow():
        guide.consume(*VOCABULARY.encode("a"), ReplyParser())
        guide.compute_mask()
        guide.check()

    with pytest.raises(RequestError, match="no way to go on") as raised:
        follow()
    assert raised.value.code == "grammar_dead_end"


SHARED = {"$defs": {"A": with_keys("a", inner=with_keys("p"))}}
A = {"$ref": "#/$defs/A"}
PATTERNED = with_keys(inner=with_keys("p")) | {"patternProperties": {"^i": with_keys("q")}}
NODE = {"allOf": [A, with_keys(next={"$ref": "#/properties/x"})]}


@pytest.mark.parametrize("kind", ["strict", "answer"])
@pytest.mark.parametrize(
    ("schema", "wrap", "declared"),
    [
        ({"allOf": [A, with_keys("b")]}, lambda v: {"a": 1, "inner": v, "b": 2}, "p"),
        ({"allOf": [A, with_keys(inner=with_keys("q"))]}, lambda v: {"inner": v}, "pq"),
        (A | with_keys(other=A), lambda v: {"other": v}, "a"),
        ({"allOf": [{"items": with_keys(key)} for key in "pq"]}, lambda v: [v], "pq"),
        (with_keys("b") | {"anyOf": [A, with_keys("c")]}, lambda v: {"inner": v, "c": 1}, "p"),
        (PATTERNED, lambda v: {"inner": v}, "pq"),
        (NODE, lambda v: {"next": {"next": {"inner": v}}}, "p"),
    ],
    ids=["inside", "combined", "shared", "items", "union", "patterned", "recursive"],
)
def test_objects_inside_combined_schemas_get_no_undeclared_key(kind, schema, wrap, declared):
    checker = Checker(holding(schema, **SHARED), kind=kind)
    value = dict.fromkeys(declared, 1)
    assert checker.admits({"x": wrap(value)})
    assert not checker.admits({"x": wrap(value | {"z": 1})})


@pytest.mark.parametrize(
    ("names", "reference"),
    [
        ({"$anchor": "pair"}, "#pair"),
        ({"$id": "pair.json"}, "pair.json"),
        ({}, "https://example.com/root.json#/$defs/a~1b"),
    ],
)
def test_a_reference_may_go_by_anchor_or_id(names, reference):
    root = {"$id": "https://example.com/root.json", "$defs": {"a/b": with_keys("a") | names}}
    checker = Checker(holding({"$ref": reference}, **root), kind="strict")
    assert checker.admits({"x": {"a": 1}})
    assert not checker.admits({"x": {"z": 1}})


def test_a_strict_union_of_references_with_a_discriminator_is_enforced():
    pets = {pet: with_keys(pet, kind={"const": pet}) | {"required": ["kind"]} for pet in "ab"}
    union = {"oneOf": [{"$ref": f"#/$defs/{pet}"} for pet in pets]}
    checker = Checker(holding(union, **{"$defs": pets}), kind="strict")
    assert checker.admits({"x": {"b": 1, "kind": "b"}})
    assert not checker.admits({"x": {"b": 1, "kind": "a"}})


def test_a_strict_refusal_advises_no_option_of_llguidances():
    refusal = compiled({"oneOf": [INTEGER, {"type": "number"}]}, is_strict=True)
    assert str(refusal).endswith("the options of a oneOf may overlap. Use anyOf.")


def chain(length):
    links = {f"d{n}": with_keys(x={"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": INTEGER}}


def test_a_long_chain_of_references_compiles():
    assert Checker(chain(450), kind="answer").admits({"x": {"x": {}}})


TOO_LARGE = {
    "symbols": lambda: {
        "prefixItems": [with_keys(*(f"{n}.{k}" for k in range(30))) for n in range(600)]
    },
    "keys": lambda: {"required": list(map(str, range(MAX_KEYS + 1)))},
    "constant": lambda: {"const": dict.fromkeys(map(str, range(MAX_KEYS + 1)))},
    "references": lambda: chain(2000),
    "unions": lambda: {"allOf": [{"anyOf": [with_keys(f"k{n}"), True]} for n in range(30)]},
}


@pytest.mark.parametrize("make", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_schema_that_is_too_large_is_refused_plainly(make):
    assert "cannot be enforced: it is too large." in str(compiled(make()))
