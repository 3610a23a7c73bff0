"""Turns one choice's tokens into the pieces of its reply."""

from collections import deque

from llm.frontend.events import Logprobs, Piece, Text
from llm.frontend.job import Job
from llm.frontend.text.detokenizer import Detokenizer
from llm.frontend.text.reply_parser import ReplyParser
from llm.frontend.text.stop import StopMatcher
from llm.frontend.text.vocabulary import Vocabulary

# Enough of the prompt for the detokenizer to see a whole character.
_TOKENS_BEFORE = 6


class ReplyWriter:
    """Passes tokens through the detokenizer, the parser and the stop matcher.

    Stop strings apply only to the answer's text, so they never break reasoning or a call.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.detokenizer = Detokenizer(vocabulary.tokenizer, vocabulary.text_alone)
        self.parser = ReplyParser()
        self.stops = StopMatcher()

    def reset(self, job: Job) -> None:
        ids, ends = self._vocabulary.control_tokens, self._vocabulary.end_tokens
        self._control = {ids[text]: text for text in job.syntax.tokens if ids[text] not in ends}
        before = job.prompt[-_TOKENS_BEFORE:].tolist() if job.continues_text else None
        self.detokenizer.reset(before, job.shows_special_tokens)
        self.parser.reset(job.syntax, job.grammar.parameter_kinds if job.grammar else None)
        self.stops.reset(job.stop)
        self._has_stops = bool(job.stop)
        self.reasoning_tokens = 0
        self._characters_in = self._characters_out = self._token_start = 0
        self._held_logprobs: deque[tuple[int, Logprobs]] = deque()

    def feed(self, token: int) -> list[Piece]:
        self._token_start = self._characters_in
        was_thinking = self.parser.is_thinking
        control = self._control.get(token)
        pieces = self.parser.feed(control or self.detokenizer.feed(token), is_token=bool(control))
        if was_thinking or self.parser.is_thinking:
            self.reasoning_tokens += 1
        return self._until_stop(pieces)

    def flush(self) -> list[Piece]:
        """Releases all held text at the reply's end. A character that was cut is dropped."""
        pieces = self._until_stop(self.parser.flush())
        return pieces + self._release(self.stops.flush())

    def release_logprobs(self, newest: Logprobs) -> tuple[Logprobs, ...]:
        """Returns the logprobs of the text released so far. The rest would reveal a stop string."""
        if not self._has_stops:
            return (newest,)
        held = self._held_logprobs
        held.append((self._token_start, newest))
        is_withholding = self.stops.is_holding or self.stops.stopped
        released = []
        while held and (not is_withholding or held[0][0] < self._characters_out):
            released.append(held.popleft()[1])
        return tuple(released)

    def _until_stop(self, pieces: list[Piece]) -> list[Piece]:
        if not self._has_stops:
            return pieces
        passed: list[Piece] = []
        for piece in pieces:
            if self.stops.stopped:
                break
            if isinstance(piece, Text):
                self._characters_in += len(piece.text)
                passed += self._release(self.stops.feed(piece.text))
            else:
                passed += [*self._release(self.stops.flush()), piece]
        return passed

    def _release(self, text: str) -> list[Piece]:
        self._characters_out += len(text)
        return [Text(text)] if text else []
