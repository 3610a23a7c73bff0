"""A grammar that would end the server, or fill its memory, is refused."""

import pytest

from llm.frontend.grammar import trial
from llm.frontend.grammar.compiler import Grammar, GrammarSource
from llm.frontend.grammar.schema_support import TOO_LARGE
from llm.frontend.request import Constraint, Tool
from llm.frontend.syntax.formats import TAGGED_JSON, ReplySyntax
from tests.llm.frontend.grammar.test_key_order import COMPILER, VOCABULARY

QUADRATIC = "a?" * 30_000
TOKEN = next(iter(VOCABULARY.control_tokens))


def chain(rules, first='"a"'):
    links = "".join(f"r{number}: r{number + 1}\n" for number in range(rules))
    return f'start: {first} r0\n{links}r{rules}: "b"'


def answer(kind, value):
    return GrammarSource(ReplySyntax(), Constraint(kind, value, "asked"))


def tool(schema):
    tools = (Tool("f", "", schema),)
    return GrammarSource(ReplySyntax(calls=TAGGED_JSON, tools=tools, must_call=True), None)


@pytest.mark.parametrize(
    ("source", "param"),
    [
        (answer("grammar", chain(20_000)), "asked"),
        (answer("grammar", chain(20_000, first=f"{TOKEN} <[{VOCABULARY.size - 1}]>")), "asked"),
        (answer("regex", QUADRATIC), "asked"),
        (tool({"properties": {"a": {"anyOf": [{"pattern": f"^{QUADRATIC}$"}]}}}), "tools"),
    ],
    ids=["rules", "rules after tokens", "regex", "pattern"],
)
def test_a_ruinous_grammar_is_refused(source, param):
    refusal = COMPILER.compile(source).result()
    assert str(refusal).endswith(TOO_LARGE)
    assert refusal.param == param


def test_a_long_grammar_compiles_and_its_own_fault_is_named():
    assert len(chain(500)) > trial.HARMLESS_CHARACTERS
    assert isinstance(COMPILER.compile(answer("grammar", chain(500))).result(), Grammar)
    refusal = COMPILER.compile(answer("grammar", chain(500, first="missing"))).result()
    assert "missing" in str(refusal)


def test_an_ordinary_grammar_starts_no_process(monkeypatch):
    monkeypatch.setattr(trial, "subprocess", None)
    for source in (answer("grammar", chain(50)), tool({"properties": {"a": {"pattern": "^a+$"}}})):
        assert isinstance(COMPILER.compile(source).result(), Grammar)
