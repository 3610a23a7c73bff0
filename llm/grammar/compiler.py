"""Compiles a request's constraint and tools into one matcher, within limits, and caches it."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, gbnf_to_lark, regex_to_lark

from llm.errors import RequestError
from llm.grammar import schemas
from llm.grammar.reply_grammar import ANSWER, ReplyGrammar, arguments_grammar
from llm.nesting import json_keys
from llm.request import Constraint, Tool
from llm.text.formats import ReplySyntax, ToolFormat
from llm.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 1 << 20
CACHED_GRAMMARS = 32
# The other limits are llguidance's own. Agents bring hundreds of tools, which need more fuel.
_LIMITS = LLParserLimits(initial_lexer_fuel=5_000_000, verbose_errors=False)

Json = dict[str, Any]


@dataclass(frozen=True)
class GrammarSource:
    syntax: ReplySyntax
    constraint: Constraint | None
    tools: tuple[Tool, ...]  # Those of `syntax.tool_names`.
    forbidden_calls: ToolFormat | None


@dataclass(frozen=True)
class Branch:
    """Shared between requests: each takes a copy of the matcher."""

    matcher: LLMatcher
    first_mask: bytes


# A reply follows any one of the branches. That of the calls comes first.
Grammar = tuple[Branch, ...]


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cached = lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, source: GrammarSource) -> Grammar:
        """Slow, but releases the GIL."""
        param = source.constraint.param if source.constraint else "tools"
        if source.constraint:
            json_keys(source.constraint.value, param)  # Checks the nesting.
        encoded = msgspec.json.encode(source)
        if len(encoded) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"Schemas and grammars may total {MAX_GRAMMAR_BYTES} bytes.", param)
        return self._cached(encoded)

    def _compile(self, encoded: bytes) -> Grammar:
        source = msgspec.json.decode(encoded, type=GrammarSource)
        constraint = source.constraint
        parts = [
            _Part(arguments_grammar(index), _of_tool(tool), f"The tool {tool.name}", "tools")
            for index, tool in enumerate(source.tools)
        ]
        if constraint:
            parts.append(_Part(ANSWER, _of_answer(constraint), constraint.param, constraint.param))
        reply = ReplyGrammar(source.syntax, self._vocabulary.added_tokens)
        larks = reply.larks(bool(constraint), source.forbidden_calls)
        return tuple(self._branch(lark, parts) for lark in larks)

    def _branch(self, lark: str, parts: list["_Part"]) -> Branch:
        named = [part.grammar | {"name": part.name} for part in parts]
        branch = self._build([{"lark_grammar": lark}, *named])
        if not branch.matcher.is_error():
            return branch
        for part in parts:
            if error := self._build([part.grammar]).matcher.get_error():
                raise _refusal(part.subject, error, part.param)
        raise _refusal("The grammar", branch.matcher.get_error(), parts[-1].param)

    def _build(self, grammars: list[Json]) -> Branch:
        text = json.dumps({"grammars": grammars})
        matcher = LLMatcher(self._vocabulary.trie(), text, log_level=0, limits=_LIMITS)
        return Branch(matcher, matcher.compute_bitmask())


@dataclass(frozen=True)
class _Part:
    name: str
    grammar: Json
    subject: str
    param: str


def _of_tool(tool: Tool) -> Json:
    schema = schemas.of_arguments(tool.parameters)
    return {"json_schema": schemas.strict(schema) if tool.strict else schemas.lenient(schema)}


def _of_answer(constraint: Constraint) -> Json:
    value = constraint.value
    match constraint.kind:
        case "json":
            return {"json_schema": schemas.strict(value)}
        case "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(value)}/"}
        case "choice":
            choices = (json.dumps(choice, ensure_ascii=False) for choice in value)
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
        case "grammar":
            try:
                return {"lark_grammar": gbnf_to_lark.any_to_lark(value)}
            except Exception as error:  # Its parser raises plain exceptions.
                raise _refusal(constraint.param, str(error), constraint.param) from error


def _refusal(subject: str, error: str, param: str) -> RequestError:
    return RequestError(f"{subject} cannot be enforced: {' '.join(error.split())[:500]}", param)
