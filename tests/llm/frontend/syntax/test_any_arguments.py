"""Generated schemas and values, in every shape of call."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.frontend.request import Tool, ToolUse
from tests.support.replies import answering, frontend
from tests.support.templates import SHAPES

TYPED_BY_SCHEMA = ("xml", "xml_with_python", "xml_with_cdata", "key_and_value")
KEYS = st.sampled_from(["a", "ab", "b-c", "d e", "x.y", "größe", "name", "properties"])
FRAGMENTS = [*"a7 \n\t\"'\\{}[](),:=<>&é😀", "true", "None", "</", "\\n", "<tool", "-1.5"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
INTEGERS = st.integers(-(2**53), 2**53)
NUMBERS = INTEGERS | st.floats(allow_nan=False, allow_infinity=False)
SCALARS = st.none() | st.booleans() | NUMBERS | TEXTS


def nested(values):
    return st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=2)


ANYTHING = st.recursive(SCALARS, nested, max_leaves=3)
LISTED = st.recursive(st.sampled_from([None, True, 7, 70, -1.5]) | TEXTS, nested, max_leaves=2)
# A case is a schema, and a strategy for its valid values.
LEAVES = st.sampled_from(
    [
        ({"type": "string"}, TEXTS),
        (
            {"type": "string", "minLength": 1, "maxLength": 3},
            st.text("a7\n'\"é😀", min_size=1, max_size=3),
        ),
        ({"type": "string", "pattern": "^a+/|b\\d$"}, st.sampled_from(["aa/", "a/ x", "x b7"])),
        ({"type": "string", "format": "date"}, st.dates().map(str)),
        ({"type": "string", "format": "uuid"}, st.uuids().map(str)),
        ({"type": "integer"}, INTEGERS),
        ({"type": "integer", "minimum": -5, "maximum": 120}, st.integers(-5, 120)),
        ({"type": "number"}, NUMBERS),
        ({"type": "boolean"}, st.booleans()),
        ({"type": "null"}, st.none()),
        ({"type": ["string", "null"]}, TEXTS | st.none()),
        ({"type": "integer", "nullable": True}, INTEGERS | st.none()),
        ({}, ANYTHING),
    ]
) | st.lists(LISTED, min_size=1, max_size=3).map(lambda v: ({"enum": v}, st.sampled_from(v)))


@st.composite
def objects(draw, cases):
    properties = draw(st.dictionaries(KEYS, cases, max_size=3))
    required = [key for key in properties if draw(st.booleans())]
    schema = {"type": "object", "properties": {k: case[0] for k, case in properties.items()}}
    optional = {key: case[1] for key, case in properties.items() if key not in required}
    if draw(st.booleans()):
        other = draw(cases)
        schema["additionalProperties"], optional["other key"] = other
    values = st.fixed_dictionaries({key: properties[key][1] for key in required}, optional=optional)
    shuffled = values.flatmap(lambda value: st.permutations(list(value.items()))).map(dict)
    return schema | {"required": required}, shuffled


def containers(cases):
    arrays = cases.map(lambda c: ({"type": "array", "items": c[0]}, st.lists(c[1], max_size=2)))
    unions = st.tuples(cases, cases).map(
        lambda c: ({"anyOf": [c[0][0], c[1][0]]}, c[0][1] | c[1][1])
    )
    return objects(cases) | arrays | unions


TOOLS = objects(st.recursive(LEAVES, containers, max_leaves=4))


def readings(text):
    """The values other than a string that the text spells."""
    for read in (json.loads, lambda text: eval(text, {"__builtins__": {}})):
        try:
            yield json.loads(json.dumps(read(text)))
        except Exception:
            continue


def is_expressible(shape, schema, arguments):
    """Without quotes, a string cannot be told from another value that its schema allows."""
    for key, value in arguments.items() if shape in TYPED_BY_SCHEMA else ():
        own = schema["properties"].get(key, schema.get("additionalProperties"))
        is_only_string = own.get("type") == "string"
        if isinstance(value, str) and not is_only_string and list(readings(value)):
            return False
        if not isinstance(value, str) and json.dumps(str(value)) in json.dumps(own):
            return False
    return True


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=25)
@given(case=TOOLS, data=st.data(), has_markers=st.booleans())
def test_valid_arguments_in_any_order_come_back_unchanged(shape, case, data, has_markers):
    front, (schema, values) = frontend(has_markers), case
    tools = [Tool("f", "", schema)]
    for arguments in data.draw(st.lists(values, min_size=2, max_size=2)):
        if is_expressible(shape, schema, arguments):
            reply = front.written(SHAPES[shape], tools, answering(("f", arguments)))
            [(_, text)] = front.follow(SHAPES[shape], reply, tools).calls
            assert json.dumps(json.loads(text)) == json.dumps(arguments)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=15)
@given(case=TOOLS, is_strict=st.booleans(), has_markers=st.booleans(), seed=st.integers(0, 999))
def test_whatever_the_grammar_admits_is_a_valid_call(shape, case, is_strict, has_markers, seed):
    """A random walk never meets a dead end, and the parser reads it as the grammar does."""
    front, schema, draws = frontend(has_markers), case[0], random.Random(seed)
    use = ToolUse("required", parallel=False)
    job = front.job(SHAPES[shape], [Tool("f", "", schema, is_strict)], tool_use=use)
    # Only a closer's own tokens are likely to end a string.
    calls = job.syntax.calls
    closers = ['"', "'", "]", "}", *(calls.parameters.string_closers if calls.parameters else ())]
    closers += ["]]></arg>", *([job.syntax.reasoning.closer] if job.syntax.reasoning else [])]
    planned, steps = [], iter(range(3000))

    def choose(mask):
        if next(steps, None) is None:
            raise TimeoutError
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
        if not planned and draws.random() < 0.5:
            planned.extend(front.vocabulary.encode(draws.choice(closers)))
        if planned and planned[0] in allowed:
            return planned.pop(0)
        planned.clear()
        return int(draws.choice(allowed))

    try:
        [(_, arguments)] = front.generate(job, choose).parsed_calls
    except TimeoutError:
        return
    if calls.parameters and not is_strict:  # A string in single quotes is then free.
        schema = json.loads(json.dumps(schema).replace('"pattern"', '"title"'))
    jsonschema.validate(
        arguments,
        json.loads(
            json.dumps(schema).replace('"integer", "nullable": true', '["integer", "null"]')
        ),
    )
