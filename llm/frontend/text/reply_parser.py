"""Splits a reply into reasoning, text and tool calls, however its text is cut into pieces."""

import re
from collections.abc import Callable

from llm.frontend.events import CallArguments, CallStart, Piece, Reasoning, Text
from llm.frontend.request import TOOL_NAME
from llm.frontend.text.formats import SPACE_BEFORE_THOUGHT, ReplySyntax
from llm.frontend.text.stop import start_of_partial


class ReplyParser:
    """A state machine over a reply's text.

    Each state is a method. It consumes what it can of `_text`, and returns the next state, or None
    to wait for more text.
    """

    def __init__(self) -> None:
        self.reset(ReplySyntax())

    def reset(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._text = ""
        self._pieces: list[Piece] = []
        self._skips_space = syntax.starts_thinking
        self._state: State = self._thinking if syntax.starts_thinking else self._reply_start
        self._arguments = _JsonScanner()
        self.calls = 0

    @property
    def is_thinking(self) -> bool:
        return self._state == self._thinking

    @property
    def is_in_calls(self) -> bool:
        return self._state in (self._before_call, self._in_arguments)

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and self._state == self._before_call

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        while True:
            if self._skips_space:
                self._text = self._text.lstrip()
                self._skips_space = not self._text
            if not (following := self._state()):
                break
            self._state = following
        pieces, self._pieces = self._pieces, []
        return pieces

    def flush(self) -> list[Piece]:
        """Releases the held text at the reply's end. A call's unfinished markup is dropped."""
        if not self._text or self._state == self._before_call:
            return []
        return [Reasoning(self._text.rstrip())] if self.is_thinking else [Text(self._text)]

    def _reply_start(self) -> "State | None":
        if reasoning := self._syntax.reasoning:
            text = re.sub(f"^{SPACE_BEFORE_THOUGHT}", "", self._text)
            if text.startswith(reasoning.opener):
                self._text, self._skips_space = text.removeprefix(reasoning.opener), True
                return self._thinking
            if reasoning.opener.startswith(text):
                return None
        return self._answer_start

    def _thinking(self) -> "State | None":
        assert self._syntax.reasoning
        if not self._release_until(self._syntax.reasoning.closer, Reasoning):
            return None
        self._skips_space = True
        return self._answer_start

    def _answer_start(self) -> "State | None":
        syntax = self._syntax
        if not syntax.calls:
            return self._plain_text
        if syntax.must_call:
            return self._before_call
        if syntax.text_before_calls:
            return self._text_before_calls
        text, opener = self._text.lstrip(), syntax.calls.opener
        starts = (opener,) if opener else tuple(map(syntax.calls.head, syntax.tool_names))
        if text.startswith(starts):
            return self._before_call
        return None if any(start.startswith(text) for start in starts) else self._plain_text

    def _plain_text(self) -> None:
        if self._text:
            self._pieces.append(Text(self._text))
            self._text = ""

    def _text_before_calls(self) -> "State | None":
        assert self._syntax.calls
        return self._before_call if self._release_until(self._syntax.calls.opener, Text) else None

    def _before_call(self) -> "State | None":
        calls = self._syntax.calls
        assert calls
        before, after = re.escape(calls.before_name), re.escape(calls.after_name)
        if not (head := re.search(rf"{before}({TOOL_NAME}){after}", self._text)):
            return None
        self._pieces.append(CallStart(self.calls, head[1]))
        self.calls += 1
        self._text, self._skips_space = self._text[head.end() :], True
        self._arguments = _JsonScanner()
        return self._in_arguments

    def _in_arguments(self) -> "State | None":
        end = self._arguments.scan(self._text)
        if self._text:
            self._pieces.append(CallArguments(self.calls - 1, self._text[:end]))
        self._text = "" if end is None else self._text[end:]
        return None if end is None else self._before_call

    def _release_until(self, marker: str, kind: type[Text | Reasoning]) -> bool:
        """Releases the text before the marker, without the space that precedes the marker."""
        before, found, after = self._text.partition(marker)
        released = before[: None if found else start_of_partial(before, marker)].rstrip()
        if released:
            self._pieces.append(kind(released))
        self._text = after if found else self._text[len(released) :]
        return bool(found)


State = Callable[[], "State | None"]


class _JsonScanner:
    """Finds the end of an object that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def scan(self, text: str) -> int | None:
        for end, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return end
        return None
