"""Which keys a grammar admits, and in which order."""

import json
from itertools import permutations

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from llm.frontend.grammar.compiler import GrammarCompiler, GrammarSource
from llm.frontend.grammar.members import MAX_TRACKED_KEYS
from llm.frontend.request import Constraint, Tool
from llm.frontend.syntax.formats import TAGGED_JSON, ReplySyntax
from llm.frontend.text.vocabulary import Vocabulary

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
READ_FILE = {
    "type": "object",
    "properties": {"limit": INTEGER, "offset": INTEGER, "path": STRING},
    "required": ["path"],
}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]}
REVERSED = {"b": 2, "a": 1}


def byte_vocabulary():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return Vocabulary(tokenizer, 257, frozenset({256}))


VOCABULARY = byte_vocabulary()
COMPILER = GrammarCompiler(VOCABULARY)


class Checker:
    """Follows text through the grammar of the first of some tools, or of an answer."""

    def __init__(self, *schemas, kind="tool"):
        if kind == "answer":
            source = GrammarSource(ReplySyntax(), Constraint("json", schemas[0], "p"))
            self._before = self._after = ""
        else:
            tools = tuple(Tool(f"f{n}", "", s, kind == "strict") for n, s in enumerate(schemas))
            source = GrammarSource(
                ReplySyntax(calls=TAGGED_JSON, tools=tools, must_call=True), None
            )
            self._before = '<tool_call>\n{"name": "f0", "arguments": '
            self._after = "}\n</tool_call>"
        grammar = COMPILER.compile(source).result()
        assert not isinstance(grammar, Exception), grammar
        [self._branch] = grammar.branches

    def may_begin(self, text):
        matcher = self._branch.matcher.deep_copy()
        tokens = VOCABULARY.encode(self._before + text)
        return matcher.try_consume_tokens(tokens) == len(tokens)

    def admits(self, value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self.may_begin(text + self._after)


def holding(schema, **root):
    return {"properties": {"x": schema}, "required": ["x"]} | root


@pytest.mark.parametrize("closed", [{}, {"additionalProperties": False}])
def test_a_tool_takes_its_keys_in_any_order_and_each_once(closed):
    tool = Checker(READ_FILE | closed)
    for order in permutations({"path": "b.txt", "offset": 20, "limit": 5}.items()):
        assert tool.admits(dict(order))
    assert tool.admits('{\n  "path" : "b.txt"\n}')
    assert not tool.admits({"offset": 20, "limit": 5})
    assert not tool.admits({})
    assert not tool.admits({"path": 5})
    assert not tool.may_begin('{"path": "a", "path')
    assert not tool.may_begin('{"path": "a", "limit": 5, "offset": 20,')
    assert not tool.may_begin('{"path":' + " " * 9)


@pytest.mark.parametrize("kind", ["strict", "answer"])
def test_strict_tools_and_answers_keep_their_order(kind):
    checker = Checker(PAIR, kind=kind)
    assert checker.admits({"a": 1, "b": 2})
    assert not checker.admits(REVERSED)


DEFS = {"$defs": {"P": PAIR, "A": {"properties": {"a": INTEGER}, "required": ["a"]}}}
REFERENCE = {"$ref": "#/$defs/P"}
EXTENDED = {"allOf": [{"$ref": "#/$defs/A"}, {"properties": {"b": INTEGER}}]}
NESTINGS = {
    "object": (PAIR, lambda pair: pair),
    "reference": (REFERENCE | {"description": "A pair."}, lambda pair: pair),
    "nullable": (PAIR | {"nullable": True}, lambda pair: pair),
    "union": ({"anyOf": [STRING, REFERENCE]}, lambda pair: pair),
    "wrapped": ({"allOf": [REFERENCE]}, lambda pair: pair),
    "extended": (EXTENDED, lambda pair: pair),
    "either": (PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, lambda pair: pair),
    "array": ({"type": "array", "items": PAIR}, lambda pair: [pair, pair]),
    "tuple": ({"type": "array", "prefixItems": [STRING, PAIR]}, lambda pair: ["s", pair]),
    "map": ({"type": "object", "additionalProperties": REFERENCE}, lambda pair: {"k": pair}),
}


@pytest.mark.parametrize(("schema", "wrap"), NESTINGS.values(), ids=NESTINGS)
def test_nested_objects_take_any_order_too(schema, wrap):
    tool = Checker(holding(schema, **DEFS))
    assert tool.admits({"x": wrap(REVERSED)})
    assert not tool.admits({"x": wrap({"b": 2})})
    assert not tool.admits({"x": wrap({"b": "2", "a": 1})})


@pytest.mark.parametrize("kind", ["tool", "strict", "answer"])
@pytest.mark.parametrize(("schema", "wrap"), NESTINGS.values(), ids=NESTINGS)
def test_no_undeclared_key_is_admitted(kind, schema, wrap):
    checker = Checker(holding(schema, **DEFS), kind=kind)
    pair = {"a": 1, "b": 2}
    assert checker.admits({"x": wrap(pair)})
    assert not checker.admits({"x": wrap(pair | {'a": 1, ': 3})})
    assert not checker.admits({"x": wrap(pair), "y": 3})


@pytest.mark.parametrize("kind", ["tool", "strict", "answer"])
@pytest.mark.parametrize(
    "asking",
    [
        {"additionalProperties": True},
        {"additionalProperties": {}},
        {"additionalProperties": INTEGER},
        {"patternProperties": {"^c": INTEGER}},
        {"required": ["a", "b", "c"]},
        {"minProperties": 3},
        {"properties": {}},
    ],
    ids=str,
)
def test_a_schema_can_ask_for_other_keys(kind, asking):
    checker = Checker(PAIR | asking, kind=kind)
    assert checker.admits({"a": 1, "b": 2, "c": 3})
    assert checker.admits({"c": 3} | REVERSED) == (kind == "tool")
    assert not checker.admits('{"a": 1, "b": 2, "a": 3}')


@pytest.mark.parametrize(
    "skipped", [{"if": {}, "then": {"properties": {"c": INTEGER}}}, {"$ref": "base.json"}], ids=str
)
def test_a_skipped_keyword_may_have_declared_other_keys(skipped):
    assert Checker(PAIR | skipped).admits({"c": 3} | REVERSED)


def test_combined_schemas_keep_each_others_nested_keys():
    halves = [holding({"properties": {key: INTEGER}}) for key in "ab"]
    for kind in ("tool", "answer"):
        assert Checker({"allOf": halves}, kind=kind).admits({"x": {"a": 1, "b": 2}})


def test_a_recursive_schema_takes_any_order_at_every_level():
    tool = Checker({"properties": {"name": STRING, "child": {"$ref": "#"}}, "required": ["name"]})
    assert tool.admits({"child": {"child": {"name": "c"}, "name": "b"}, "name": "a"})
    assert not tool.admits({"child": {"child": {}, "name": "b"}, "name": "a"})


@pytest.mark.parametrize("bound", [{}, {"minProperties": MAX_TRACKED_KEYS}], ids=str)
def test_every_key_at_the_limit_is_tracked(bound):
    keys = [f"k{n}" for n in range(MAX_TRACKED_KEYS)]
    tool = Checker({"properties": dict.fromkeys(keys, INTEGER)} | bound)
    assert tool.admits(dict.fromkeys(reversed(keys), 1))
    assert tool.admits({"k63": 1}) == (not bound)
    assert not tool.may_begin(json.dumps(dict.fromkeys(keys, 1))[:-1] + ",")


def test_past_the_limit_the_order_is_still_free():
    keys = [f"k{n}" for n in range(MAX_TRACKED_KEYS + 6)]
    tool = Checker({"properties": dict.fromkeys(keys, INTEGER), "required": keys[-1:]})
    assert tool.admits(dict.fromkeys(reversed(keys), 1))
    assert not tool.admits(dict.fromkeys(keys[:-1], 1))
    assert not tool.admits({keys[-1]: 1, "other": 1})
    all_required = Checker({"properties": dict.fromkeys(keys, INTEGER), "required": keys})
    assert all_required.admits(dict.fromkeys(reversed(keys), 1))
    assert not all_required.admits(dict.fromkeys(keys[1:], 1))


@pytest.mark.parametrize(
    "broken",
    [
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/properties/x"},
        {"anyOf": [{"$ref": "#/properties/x"}]},
        {"type": "string", "required": True},
        {"type": "dict", "properties": [], "required": "a"},
        {"type": "any", "items": PAIR, "maxItems": -1},
        {"type": "string", "pattern": "^(?!a)s$"},
        {"type": "string", "format": "odd"},
        {"type": "string", "enum": [1, 2]},
        {"not": {"type": "null"}},
        "string",
    ],
    ids=str,
)
def test_a_broken_property_is_free_and_the_others_are_still_held(broken):
    tool = Checker({"properties": {"x": broken, "n": INTEGER}, "required": ["n"]})
    assert tool.admits({"n": 1, "x": "s"})
    assert not tool.admits({"x": "s"})


def test_a_schema_that_expands_without_bound_still_compiles():
    unions = [{"anyOf": [holding(INTEGER), {"properties": {f"k{n}": STRING}}]} for n in range(30)]
    assert Checker({"allOf": unions}).admits({"x": 1})
    chain = {f"d{n}": {"properties": {"x": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(2000)}
    assert Checker({"$defs": chain, "$ref": "#/$defs/d0"}).admits({"x": {"x": {}}})


def test_hundreds_of_tools_compile():
    schemas = [{"properties": {f"t{t}k{k}": PAIR for k in range(8)}} for t in range(300)]
    assert Checker(*schemas).admits({"t0k7": REVERSED, "t0k0": REVERSED})


KEYS = st.sampled_from(["a", "b", 'q"\\', "é😀\n\x7f", "properties"])


def containers(values):
    objects = st.fixed_dictionaries(
        {"type": st.just("object"), "properties": st.dictionaries(KEYS, values, min_size=1)},
        optional={"minProperties": st.integers(0, 1), "maxProperties": st.integers(2, 3)},
    ).flatmap(
        lambda schema: st.lists(st.sampled_from([*schema["properties"]]), max_size=2).map(
            lambda keys: schema | {"required": [*{*keys}], "additionalProperties": False}
        )
    )
    arrays = st.fixed_dictionaries(
        {"type": st.just("array"), "items": values},
        optional={
            "prefixItems": st.lists(values, min_size=1, max_size=2),
            "minItems": st.integers(0, 2),
            "maxItems": st.integers(2, 3),
        },
    )
    return objects | arrays | st.lists(values, min_size=1, max_size=2).map(lambda v: {"anyOf": v})


def near(schema):
    """Values in the schema's shape, with keys in any order. Many break one of its rules."""
    if "anyOf" in schema:
        return st.one_of([near(option) for option in schema["anyOf"]])
    if "properties" in schema:
        optional = {key: near(each) for key, each in schema["properties"].items()}
        members = st.fixed_dictionaries({}, optional=optional).map(lambda d: [*d.items()])
        return members.flatmap(st.permutations).map(dict)
    if "items" in schema:
        items = [*schema.get("prefixItems", []), *[schema["items"]] * 4]
        return st.integers(0, 4).flatmap(lambda n: st.tuples(*map(near, items[:n])).map(list))
    return st.sampled_from([1, 1, 1, "s"])


@settings(max_examples=150)
@given(containers(st.recursive(st.just(INTEGER), containers, max_leaves=4)), st.data())
def test_a_tool_admits_exactly_the_valid_values(schema, data):
    tool, validator = Checker(holding(schema)), jsonschema.Draft202012Validator(schema)
    for value in data.draw(st.lists(near(schema), min_size=4, max_size=4)):
        assert tool.admits({"x": value}) == validator.is_valid(value)
