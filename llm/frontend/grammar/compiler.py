"""Compiles a request's constraint and tools into one matcher, within limits, and caches it."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import msgspec
from llguidance import LLMatcher

from llm.errors import RequestError, is_panic
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.grammar import schemas, trial
from llm.frontend.grammar.answers import answer_grammar, precisions
from llm.frontend.grammar.branch import Branch
from llm.frontend.grammar.reply_grammar import ANSWER, ReplyForm, ReplyGrammar, arguments_grammar
from llm.frontend.grammar.schema_loosening import without_fragile_keywords
from llm.frontend.grammar.schema_support import TOO_LARGE, plain_reason
from llm.frontend.grammar.schema_tree import Json, UnenforceableError, rewrite
from llm.frontend.grammar.schemas import Precision
from llm.frontend.grammar.tool_arguments import ArgumentGrammars
from llm.frontend.nesting import json_keys
from llm.frontend.request import MAX_GRAMMAR_BYTES, Constraint, Tool
from llm.frontend.syntax.formats import CallFormat, ParameterKinds, ReplySyntax
from llm.frontend.syntax.markup import split_at_token
from llm.frontend.text.vocabulary import Vocabulary

CACHED_GRAMMARS = 32


@dataclass(frozen=True)
class GrammarSource:
    syntax: ReplySyntax
    constraint: Constraint | None
    forbidden_calls: CallFormat | None = None

    @property
    def param(self) -> str:
        """The field that an error names when no one part is at fault."""
        return self.constraint.param if self.constraint else "tools"


@dataclass(frozen=True)
class Grammar:
    branches: tuple[Branch, ...]  # A reply follows any one of them.
    parameter_kinds: dict[str, ParameterKinds]  # By tool. The parser types their values by these.
    is_approximate: bool  # It admits answers that break their schema.


class Compilation:
    """A grammar that is compiled once, on the first thread that asks for it."""

    def __init__(self, attempt: Callable[[bytes], Grammar | RequestError], source: bytes) -> None:
        self.nbytes = len(source)
        self._attempt = partial(attempt, source)
        self._lock = threading.Lock()
        self._result: Grammar | RequestError | None = None

    @property
    def is_done(self) -> bool:
        return self._result is not None

    def result(self) -> Grammar | RequestError:
        """Returns a refusal too, since raising a cached one again would grow its traceback."""
        with self._lock:
            if self._result is None:
                self._result = self._attempt()
            return self._result


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cached = lru_cache(CACHED_GRAMMARS)(partial(Compilation, self._attempt))

    def compile(self, source: GrammarSource) -> Compilation:
        """Checks the limits. Requests with equal sources share one compilation."""
        param = source.param
        if source.constraint:
            json_keys(source.constraint.value, param)  # Checks the nesting.
        encoded = msgspec.json.encode(source)
        if len(encoded) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"Schemas and grammars may total {MAX_GRAMMAR_BYTES} bytes.", param)
        return self._cached(encoded)

    def _attempt(self, encoded: bytes) -> Grammar | RequestError:
        """Returns the most precise grammar that compiles, or else the last refusal."""
        source = msgspec.json.decode(encoded, type=GrammarSource)
        given = {"tools": [tool.parameters for tool in source.syntax.tools]}
        if source.constraint:
            given[source.param] = [source.constraint.value]
        for param, value in given.items():
            if self._exceeds_limits(list(trial.long_patterns(value))):
                return _refusal(f"A pattern in {param}", TOO_LARGE, param)
        for precision in precisions(source.constraint):
            try:
                return self._compile(source, precision)
            except RequestError as error:
                refusal = error
            except BaseException as error:
                if not is_panic(error):
                    raise
                refusal = _refusal("The grammar", str(error), source.param)
            if refusal.param == "tools" or str(refusal).endswith(TOO_LARGE):
                break
        return refusal

    def _compile(self, source: GrammarSource, precision: Precision) -> Grammar:
        syntax, constraint = source.syntax, source.constraint
        tokens = {text: self._vocabulary.control_tokens[text] for text in syntax.tokens}
        arguments = ArgumentGrammars(syntax.calls.parameters if syntax.calls else None, tokens)
        parts = [_tool_part(index, tool, arguments) for index, tool in enumerate(syntax.tools)]
        if constraint:
            parts.append(answer := _answer_part(constraint, precision))
            is_written = constraint.kind in ("regex", "grammar")
            is_long = is_written and len(constraint.value) > trial.HARMLESS_CHARACTERS
            if is_long and self._exceeds_limits([answer.grammar]):
                raise _refusal(answer.subject, TOO_LARGE, answer.param)
        forms = ReplyGrammar(syntax, tokens).forms(bool(constraint), source.forbidden_calls)
        options = {"no_forcing": self._spells_control_token(source)}
        try:
            branches = tuple(self._branch(form, options, parts, syntax) for form in forms)
        except RequestError:
            # A tool that is not strict rather loses some keywords than fails every request.
            loose = [index for index, tool in enumerate(syntax.tools) if not tool.strict]
            if not (failed := [index for index in loose if self._error(parts[index])]):
                raise
            for index in failed:
                parts[index] = _tool_part(index, _coarse(syntax.tools[index]), arguments)
            branches = tuple(self._branch(form, options, parts, syntax) for form in forms)
        return Grammar(
            branches=branches,
            parameter_kinds={
                t.name: part.kinds for t, part in zip(syntax.tools, parts, strict=False)
            },
            is_approximate=precision != "exact",
        )

    def _exceeds_limits(self, grammars: list[Json]) -> bool:
        if not grammars:
            return False
        vocabulary = self._vocabulary
        size = max(vocabulary.size, vocabulary.tokenizer.get_vocab_size())
        return not trial.are_harmless(grammars, vocabulary.control_tokens, size)

    def _spells_control_token(self, source: GrammarSource) -> bool:
        """Where only one text can follow, llguidance forces its tokens, control tokens included."""
        given = [source.constraint, *(tool.parameters for tool in source.syntax.tools)]
        text = msgspec.json.encode(given).decode().replace("\\", "")
        return any(self._vocabulary.control_pattern.find_all(text))

    def _branch(
        self, form: ReplyForm, options: Json, parts: list["_Part"], syntax: ReplySyntax
    ) -> Branch:
        named = [part.grammar | {"name": part.name} for part in parts]
        lark = f"%llguidance {json.dumps(options)}\n{form.lark}"
        matcher = self._matcher([{"lark_grammar": lark}, *named])
        vocabulary, ids = self._vocabulary, self._vocabulary.control_tokens
        markup = syntax.calls.parameters if syntax.calls else None
        closers = markup.string_closers if markup else ()
        closing = (split_at_token(closer, syntax.tokens)[1] for closer in closers)
        branch = Branch(
            matcher=matcher,
            thinks=form.thinks,
            may_call=form.may_call,
            spellings={
                ids[text]: vocabulary.trie().greedy_tokenize(text)
                for text in syntax.tokens
                if ids[text] not in vocabulary.end_tokens
            },
            string_closers=frozenset(ids[text] for text in closing if text),
        )
        branch.compute_mask(is_in_calls=False)
        if not matcher.is_error():
            return branch
        for part in parts:  # Find the part at fault, to name it.
            if error := self._error(part):
                raise _refusal(part.subject, error, part.param)
        raise _refusal("The grammar", matcher.get_error(), parts[-1].param if parts else "tools")

    def _error(self, part: "_Part") -> str:
        alone = self._matcher([part.grammar])
        alone.compute_bitmask()
        return alone.get_error()

    def _matcher(self, grammars: list[Json]) -> LLMatcher:
        stop_if_abandoned()
        text = json.dumps({"grammars": grammars})
        return LLMatcher(self._vocabulary.trie(), text, log_level=0, limits=trial.LIMITS)


@dataclass(frozen=True)
class _Part:
    """The grammar of the answer or of one tool. `subject` and `param` name it in errors."""

    name: str
    grammar: Json
    subject: str
    param: str
    kinds: ParameterKinds = field(default_factory=dict)


def _tool_part(index: int, tool: Tool, arguments: ArgumentGrammars) -> _Part:
    stop_if_abandoned()
    subject = f"The tool {tool.name}"
    try:
        grammar, kinds = arguments.grammar(schemas.of_arguments(tool.parameters), tool.strict)
    except UnenforceableError as error:
        raise _refusal(subject, str(error), "tools") from error
    return _Part(arguments_grammar(index), grammar, subject, "tools", kinds)


def _coarse(tool: Tool) -> Tool:
    schema = rewrite(schemas.standard(tool.parameters or {}), without_fragile_keywords)
    return msgspec.structs.replace(tool, parameters=schema)


def _answer_part(constraint: Constraint, precision: Precision) -> _Part:
    param = constraint.param
    try:
        grammar = answer_grammar(constraint, precision)
        return _Part(name=ANSWER, grammar=grammar, subject=param, param=param)
    except UnenforceableError as error:
        raise _refusal(param, str(error), param) from error


def _refusal(subject: str, error: str, param: str) -> RequestError:
    return RequestError(f"{subject} cannot be enforced: {plain_reason(error)}", param)
