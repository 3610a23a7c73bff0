"""Compiles a request's constraint and tools into one matcher, within limits, and caches it."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits

from llm.errors import RequestError
from llm.frontend.grammar import schemas
from llm.frontend.grammar.answers import answer_grammar, precisions
from llm.frontend.grammar.reply_grammar import ANSWER, ReplyForm, ReplyGrammar, arguments_grammar
from llm.frontend.grammar.schema_support import TOO_LARGE, plain_reason
from llm.frontend.grammar.schemas import Precision, UnenforceableError
from llm.frontend.grammar.tool_arguments import any_order_grammar
from llm.frontend.nesting import json_keys
from llm.frontend.request import Constraint, Tool
from llm.frontend.text.formats import ReplySyntax, ToolFormat
from llm.frontend.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 1 << 20
GRAMMAR_THREADS = 4
CACHED_GRAMMARS = 32
# These are above llguidance's defaults, since agents bring hundreds of tools and wide schemas.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=5_000_000,
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)

Json = dict[str, Any]


@dataclass(frozen=True)
class GrammarSource:
    syntax: ReplySyntax
    constraint: Constraint | None
    tools: tuple[Tool, ...]  # The tools that `syntax.tool_names` lists, in that order.
    forbidden_calls: ToolFormat | None


@dataclass
class Branch:
    """A compiled `ReplyForm`, and the tokens that may come next. Each choice works on a copy."""

    matcher: LLMatcher
    mask: bytes
    thinks: bool
    may_call: bool
    is_approximate: bool = False  # It admits answers that break their schema.


# A reply follows any one of the branches.
Grammar = tuple[Branch, ...]


# An error is returned, not raised: raising a cached exception again would grow its traceback.
Compilation = Future[Grammar | RequestError]


class GrammarCompiler:
    """Compiles on its own threads, so a slow grammar delays only other uncached grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._workers = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")
        self._cached = lru_cache(CACHED_GRAMMARS)(self._start)

    def warm_up(self) -> None:
        self._workers.submit(self._vocabulary.trie)

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    def compile(self, source: GrammarSource) -> Compilation:
        """Starts compiling, unless cached. Requests share the future, so none may cancel it."""
        param = source.constraint.param if source.constraint else "tools"
        if source.constraint:
            json_keys(source.constraint.value, param)  # Checks the nesting.
        encoded = msgspec.json.encode(source)
        if len(encoded) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"Schemas and grammars may total {MAX_GRAMMAR_BYTES} bytes.", param)
        return self._cached(encoded)

    def _start(self, encoded: bytes) -> Compilation:
        return self._workers.submit(self._attempt, encoded)

    def _attempt(self, encoded: bytes) -> Grammar | RequestError:
        """Returns the most precise grammar that compiles, or else the last refusal."""
        source = msgspec.json.decode(encoded, type=GrammarSource)
        for precision in precisions(source.constraint):
            try:
                grammar = self._compile(source, precision)
                return tuple(replace(each, is_approximate=precision != "exact") for each in grammar)
            except RequestError as error:
                refusal = error
            if refusal.param == "tools" or str(refusal).endswith(TOO_LARGE):
                break
        return refusal

    def _compile(self, source: GrammarSource, precision: Precision) -> Grammar:
        constraint = source.constraint
        leaves: dict[bytes, Json | None] = {}
        parts = [_tool_part(index, tool, leaves) for index, tool in enumerate(source.tools)]
        parts += [_answer_part(constraint, precision)] if constraint else []
        reply = ReplyGrammar(source.syntax, self._vocabulary.added_tokens)
        forms = reply.forms(bool(constraint), source.forbidden_calls)
        return tuple(self._branch(form, parts) for form in forms)

    def _branch(self, form: ReplyForm, parts: list["_Part"]) -> Branch:
        named = [part.grammar | {"name": part.name} for part in parts]
        matcher = self._matcher([{"lark_grammar": form.lark}, *named])
        branch = Branch(
            matcher=matcher,
            mask=matcher.compute_bitmask(),
            thinks=form.thinks,
            may_call=form.may_call,
        )
        if not branch.matcher.is_error():
            return branch
        for part in parts:  # Find the part at fault, to name it.
            alone = self._matcher([part.grammar])
            alone.compute_bitmask()
            if error := alone.get_error():
                raise _refusal(part.subject, error, part.param)
        raise _refusal("The grammar", matcher.get_error(), parts[-1].param if parts else "tools")

    def _matcher(self, grammars: list[Json]) -> LLMatcher:
        text = json.dumps({"grammars": grammars})
        return LLMatcher(self._vocabulary.trie(), text, log_level=0, limits=_LIMITS)


@dataclass(frozen=True)
class _Part:
    """The grammar of the answer or of one tool. `subject` and `param` name it in errors."""

    name: str
    grammar: Json
    subject: str
    param: str


def _tool_part(index: int, tool: Tool, leaves: dict[bytes, Json | None]) -> _Part:
    schema, subject = schemas.of_arguments(tool.parameters), f"The tool {tool.name}"
    try:
        grammar: Json = (
            {"json_schema": schemas.strict(schema)}
            if tool.strict
            else {"lark_grammar": any_order_grammar(schema, leaves)}
        )
    except UnenforceableError as error:
        raise _refusal(subject, str(error), "tools") from error
    return _Part(name=arguments_grammar(index), grammar=grammar, subject=subject, param="tools")


def _answer_part(constraint: Constraint, precision: Precision) -> _Part:
    param = constraint.param
    try:
        grammar = answer_grammar(constraint, precision)
        return _Part(name=ANSWER, grammar=grammar, subject=param, param=param)
    except UnenforceableError as error:
        raise _refusal(param, str(error), param) from error


def _refusal(subject: str, error: str, param: str) -> RequestError:
    return RequestError(f"{subject} cannot be enforced: {plain_reason(error)}", param)
