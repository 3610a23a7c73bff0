"""Splits a reply into reasoning, text and tool calls, however its text is cut into pieces."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from llm.frontend.events import CallArguments, CallStart, Piece, Reasoning, Text
from llm.frontend.request import TOOL_NAME
from llm.frontend.syntax.formats import (
    AnswerFormat,
    CallFormat,
    ParameterKinds,
    ReasoningFormat,
    ReplySyntax,
    ValueKinds,
)
from llm.frontend.syntax.markup import SPACE, any_of, escape, through_first_tag
from llm.frontend.text.argument_parser import ParameterParser, copy_json_object
from llm.frontend.text.reader import MalformedError, Match, Reader, Waiting, compiled

_NEVER = "\ud800"  # Decoded text has no surrogates.


class ReplyParser:
    def __init__(self) -> None:
        self.reset(ReplySyntax())

    def reset(self, syntax: ReplySyntax, kinds: Mapping[str, ParameterKinds] | None = None) -> None:
        """`kinds` comes from the tools' grammar, and is needed where calls are not JSON."""
        self._syntax = syntax
        self._kinds = kinds or {}
        self._reader = Reader(syntax.tokens)
        self._pieces: list[Piece] = []
        self._reading = self._reply()
        self._calls = 0
        self.is_in_calls = False
        self.has_whole_calls = False
        self.is_thinking = syntax.starts_thinking
        self.has_reasoning: bool | None = None  # None while the reply's start leaves it open.

    def feed(self, text: str, is_token: bool = False) -> list[Piece]:
        """`is_token` says that the text is one of the syntax's control tokens."""
        self._reader.add(text, is_token)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def flush(self) -> list[Piece]:
        """Releases the held text at the reply's end. A call's unfinished markup is dropped."""
        text, closer = self._reader.text, through_first_tag(self._syntax.answer.closer)
        if not text or self.is_in_calls or (closer and text.lstrip().startswith(closer)):
            return []
        if not self.is_thinking:
            return [Text(text)]
        return [Reasoning(text.rstrip() if self.has_reasoning else text.strip())]

    def _reply(self) -> Waiting[None]:
        between = ""
        while True:
            yield from self._reasoning()
            if self._syntax.must_call or (yield from self._begins_with_call()):
                break
            if (yield from self._answer(between)):
                break
            between = "\n\n"
        self.is_in_calls = True
        with suppress(MalformedError):
            yield from self._all_calls()

    def _reasoning(self) -> Waiting[None]:
        reader, reasoning, calls = self._reader, self._syntax.reasoning, self._syntax.calls
        # A model may skip the reasoning that its prompt has opened, and call at once.
        if self.is_thinking and calls and calls.triggers:
            self.is_thinking = not (yield from reader.peek(SPACE + any_of(calls.triggers)))
        while reasoning and (
            self.is_thinking or (yield from reader.accept(SPACE + escape(reasoning.opener)))
        ):
            self.is_thinking = self.has_reasoning = True
            yield from reader.skip_space()
            yield from self._release_until(escape(reasoning.closer), Reasoning)
            self.is_thinking = False
            yield from reader.skip_space()
        self.has_reasoning = bool(self.has_reasoning)

    def _begins_with_call(self) -> Waiting[bool]:
        if not (calls := self._syntax.calls):
            return False
        head = _head(calls, calls.starts)
        triggers = any_of(calls.triggers) if calls.triggers else _NEVER
        found = yield from self._reader.peek(rf"\s*{triggers}|{head}")
        names = (None, *(tool.name for tool in self._syntax.tools))
        return found is not None and found[1] in names

    def _answer(self, between: str) -> Waiting[bool]:
        """Returns true at a trigger, and false where the reply's next message begins."""
        reader, syntax = self._reader, self._syntax
        if openers := [each for each in syntax.answer.openers if each]:
            yield from reader.accept(rf"\s*{any_of(openers)}")
        if between:
            self._pieces.append(Text(between))
        triggers = syntax.calls.triggers if syntax.calls and syntax.text_before_calls else ()
        if ending := _answer_ending(triggers, syntax.answer, syntax.reasoning):
            trigger = (yield from self._release_until(ending, Text))[1]
            reader.text = (trigger or "") + reader.text
            return trigger is not None
        while True:
            if reader.text:
                self._pieces.append(Text(reader.text))
                reader.text = ""
            yield

    def _release_until(self, pattern: str, kind: type[Text | Reasoning]) -> Waiting[Match]:
        """Releases the text before the pattern, and drops the pattern and the space before it."""
        reader, search = self._reader, compiled(pattern).search
        while True:
            found = search(reader.text, partial=True)
            start = found.start() if found else len(reader.text)
            if released := reader.text[:start].rstrip():
                self._pieces.append(kind(released))
            if found and not found.partial:
                reader.text = reader.text[found.end() :]
                return found
            reader.text = reader.text[len(released) :]
            yield

    def _all_calls(self) -> Waiting[None]:
        calls = self._syntax.calls
        assert calls
        before_name = calls.starts
        while before_name:
            name = (yield from self._reader.expect(_head(calls, before_name)))[1]
            self._pieces.append(CallStart(self._calls, name))
            self._calls += 1
            self.has_whole_calls = False
            if calls.parameters:
                parser = ParameterParser(self._reader, calls.parameters, self._write_arguments)
                yield from parser.read(self._kinds.get(name) or {None: ValueKinds()})
            else:
                yield from copy_json_object(self._reader, self._write_arguments)
            self.has_whole_calls = True
            before_name = calls.separators

    def _write_arguments(self, text: str) -> None:
        if self._pieces and isinstance(last := self._pieces[-1], CallArguments):
            text = last.text + text
            self._pieces.pop()
        if text:
            self._pieces.append(CallArguments(self._calls - 1, text))


@lru_cache(64)
def _answer_ending(
    triggers: tuple[str, ...], answer: AnswerFormat, reasoning: ReasoningFormat | None
) -> str:
    """Returns the pattern for what ends an answer's text, if anything. Its group is a trigger."""
    trigger, endings = f"({any_of(triggers or [_NEVER])})", []
    if closer := answer.closer:  # It is markup only if nothing but calls follows it.
        trigger = rf"(?:{escape(through_first_tag(closer))}\s*)?{trigger}"
        endings.append(rf"{escape(closer)}\s*{_NEVER}")
    if reasoning and reasoning.reopens_turn:
        following = any_of(filter(None, (*answer.openers, reasoning.opener)))
        endings.append(rf"{escape(reasoning.closer)}(?={SPACE}{following})")
    return "|".join([trigger, *endings]) if triggers or endings else ""


@lru_cache(64)
def _head(calls: CallFormat, before_name: tuple[str, ...]) -> str:
    """Returns the pattern for all that precedes a call's arguments. Its group is the name."""
    before = any_of(each.lstrip() for each in before_name)
    after = any_of(calls.after_name) if all(calls.after_name) else r"(?=[^\w.:/-])"
    return rf"\s*{before}({TOOL_NAME}){after}"
