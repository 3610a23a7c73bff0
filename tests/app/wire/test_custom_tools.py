"""A custom tool's grammar as a pattern, and its input read back out of a call's arguments."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert

from app.wire.responses.custom_input import InputReader
from app.wire.responses.grammars import MAX_GRAMMAR_CHARACTERS, GrammarError, GrammarTranslator
from app.wire.responses.tools import Toolbox, WireTools


@pytest.mark.parametrize(
    ("lark", "valid", "invalid"),
    [
        ('start: "a.b" | "[c]"+', ["a.b", "[c][c]"], ["axb", "c", "a.b[c]", ""]),
        ('start: "a" b -> first  // Or:\n  | "c"\n\n?b.2: ["b"] "!"', ["ab!", "a!", "c"], ["ac"]),
        ('start: "ab"~2 "c"~1..2 "d"{,1}', ["ababc", "ababccd"], ["abbc", "abab", "ababcdd"]),
        ('start: "go"i "a".."c" /x|y\\// /./s', ["GObx\n", "goay/z"], ["goBx.", "y/z", "godx."]),
        (r'start: "\"\\\n\x41\u00e9#//"', ['"\\\nAé#//'], ["\\x41"]),
        (
            "start: N W\n%import common.NUMBER -> N\n%import common (WORD, LF)\nW: WORD LF",
            ["1.5e3ab\n"],
            ["1"],
        ),
        ('start: WORD+ "."\nWORD: "a" "b"\n%ignore " "\n%ignore /_/', [" ab _ab. "], ["a b."]),
    ],
)
def test_a_lark_grammar_becomes_the_pattern_of_its_language(lark, valid, invalid):
    pattern = GrammarTranslator().pattern("lark", lark)
    assert [text for text in valid + invalid if re.search(pattern, text)] == valid


DOUBLING = "\n".join(["start: r0", *(f"r{i}: r{i + 1} r{i + 1}" for i in range(99)), 'r99: "a"'])


@pytest.mark.parametrize(
    ("syntax", "definition", "words"),
    [
        ("lark", 'start: a\na: "x" b\nb: a | "y"', "[ab] is recursive"),
        ("lark", "start: other", "other is not defined"),
        ("lark", 'a: "x"', "start is not defined"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", 'start: ("a"', "brackets"),
        ("lark", "start: %json {}", "%json"),
        ("lark", 'start[lazy]: "a"', "not supported"),
        ("lark", "start: A\n%import common.A", "common.A is not known"),
        ("lark", r'start: "\ud800"', "bad escape"),
        ("lark", DOUBLING, str(MAX_GRAMMAR_CHARACTERS)),
        ("regex", "a)|(b", "brackets"),
    ],
)
def test_a_grammar_without_a_pattern_is_refused_with_the_cause(syntax, definition, words):
    with pytest.raises(GrammarError, match=words):
        GrammarTranslator().pattern(syntax, definition)


def test_the_model_is_shown_the_grammar_and_a_namespaces_description_once():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "yes" | "no"'}
    inner = [
        {"type": "custom", "name": name, "description": "Votes.", "format": grammar}
        for name in "ab"
    ]
    tools = [{"type": "namespace", "name": "poll", "description": "For polls.", "tools": inner}]
    functions = Toolbox([(convert(tools, WireTools), "tools")]).functions()
    assert [function.name for function in functions] == ["poll__a", "poll__b"]
    assert ["For polls." in function.description for function in functions] == [True, False]
    for function in functions:
        assert function.description.startswith("Votes.")
        assert function.description.endswith(grammar["definition"])


@given(
    st.text(st.sampled_from('a"\\u\né😀 ') | st.characters(codec="utf-8")),
    st.booleans(),
    st.integers(1, 9),
)
def test_any_split_of_the_arguments_gives_the_same_input(text, is_ascii, step):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=is_ascii, indent=1), InputReader()
    deltas = [reader.add(arguments[i : i + step]) for i in range(0, len(arguments), step)]
    assert "".join(deltas) == reader.text == text


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    reader = InputReader()
    for character in r'{"input": "\ud83d\u0041 \ude00 \ud83d"}':
        reader.add(character)
    assert reader.text == "\ufffdA \ufffd \ufffd"
