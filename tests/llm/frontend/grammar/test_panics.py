"""A panic in llguidance refuses the one request that caused it."""

import pytest
from llguidance import LLMatcher

from llm.errors import RequestError
from llm.frontend.grammar.compiler import Grammar, GrammarCompiler, GrammarSource
from llm.frontend.request import Constraint, Tool
from llm.frontend.syntax.formats import TAGGED_JSON, ReplySyntax
from tests.llm.frontend.grammar.test_key_order import VOCABULARY


class PanicException(BaseException):
    """Stands in for pyo3's, which cannot be imported."""


def schema_with(key):
    options = [{"const": key}, {"type": "integer"}]
    return {"type": "object", "properties": {key: {"oneOf": options}}}


def answer(key):
    return GrammarSource(ReplySyntax(), Constraint("json", schema_with(key), "schema", True))


def tool(key):
    tools = (Tool("f", "", schema_with(key), False),)
    return GrammarSource(ReplySyntax(calls=TAGGED_JSON, tools=tools, must_call=True), None)


def raise_on_bad_grammars(monkeypatch, module, error):
    def check(grammar):
        if "bad" in grammar:
            raise error
        return grammar

    class Matcher:
        grammar_from_json_schema = LLMatcher.grammar_from_json_schema

        def __new__(cls, tokenizer, grammar, **options):
            return LLMatcher(tokenizer, check(grammar), **options)

        @staticmethod
        def validate_grammar(grammar):
            return LLMatcher.validate_grammar(check(grammar))

    monkeypatch.setattr(f"llm.frontend.grammar.{module}.LLMatcher", Matcher)


@pytest.fixture
def compiler():
    return GrammarCompiler(VOCABULARY)


@pytest.mark.parametrize("module", ["schema_support", "compiler"])
@pytest.mark.parametrize(("source", "param"), [(answer, "schema"), (tool, "tools")])
def test_a_panic_is_a_refusal_and_others_compile(compiler, monkeypatch, module, source, param):
    raise_on_bad_grammars(monkeypatch, module, PanicException("index out of bounds"))
    refusal = compiler.compile(source("bad")).result()
    assert isinstance(refusal, RequestError)
    assert str(refusal) == "The grammar cannot be enforced: index out of bounds"
    assert refusal.param == param
    assert isinstance(compiler.compile(source("good")).result(), Grammar)


def test_a_fault_of_the_server_is_not_blamed_on_the_request(compiler, monkeypatch):
    raise_on_bad_grammars(monkeypatch, "compiler", MemoryError())
    with pytest.raises(MemoryError):
        compiler.compile(answer("bad")).result()
