"""Tokenizes a long text in pieces, into the tokens that one call for all of it would give.

One call takes hundreds of bytes a token and cannot be stopped. But no place in a text is a safe
cut for every tokenizer, so none is assumed. Each window begins well inside the one before, and
counts only if it gives the same tokens where they overlap.
"""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, takewhile
from typing import TypeAlias

from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE, Unigram

from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned

# A list would take ten times the memory.
TokenIds: TypeAlias = "array[int]"

PIECE_CHARACTERS = 1 << 15
# A window grows by a piece for as long as it has no joint, up to this many characters.
LONGEST_WINDOW = 1 << 17
# A run without a joint fits a window if it is this short, wherever the pieces happen to end.
LONGEST_RUN = 60_000
# Windows overlap by three margins. Each has at least this many characters and tokens.
_MARGIN_CHARACTERS = 512
_MARGIN_TOKENS = 8
# A run of one character is tokenized in step with its start, which a prefix space can move. Then a
# window falls in step if it begins a few characters earlier or later.
_SHIFTS = sorted(range(-8, 9), key=abs)


class TooManyTokensError(Exception):
    """Tokenizing has stopped before the text's end."""


class UnbrokenTextError(Exception):
    """A stretch of the text is too long for one window, and its tokens depend on all of it."""

    def refusal(self, param: str) -> RequestError:
        return RequestError(
            f"The {param} has a run of over {LONGEST_RUN} characters that "
            "this model's tokenizer can only read whole. Shorten the run, or break it up.",
            param,
            "context_length_exceeded",
        )


@dataclass(frozen=True, kw_only=True)
class _Joint:
    """Where a window begins. It reads `head`, and then the text from `start` on.

    The head is the beginning of the word that `start` is in, however far back that lies. So the
    pre-tokenizer reads on in the right state, and a word whose end changes its start is noticed.
    """

    head: str = ""
    start: int = 0
    overlap: list[int] = field(default_factory=list)  # The window must begin with these tokens.
    settled: int = 0  # How many of the text's tokens come before those that follow the overlap.


class PieceEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        piece: int = PIECE_CHARACTERS,
        margin: int = _MARGIN_CHARACTERS,
    ) -> None:
        self._tokenizer = tokenizer
        self._piece = piece
        self._margin = margin
        probe = tokenizer.encode("a")
        before = len(list(takewhile(bool, probe.special_tokens_mask)))
        after = len(list(takewhile(bool, reversed(probe.special_tokens_mask[before:]))))
        # These are the special tokens that the tokenizer puts around a text.
        self.start_tokens = array("i", probe.ids[:before])
        self.end_tokens = array("i", probe.ids[len(probe) - after :])

    def encode(
        self, text: str, most: int | None = None, add_special_tokens: bool = False, lead: str = ""
    ) -> TokenIds:
        """Encodes a short `lead` and then the text, as one.

        It raises `TooManyTokensError` once it has over `most` tokens and more text to go.
        """
        stop_if_abandoned()
        if len(text) <= self._piece:
            return array("i", self._ids(lead + text, add_special_tokens))
        tokens = array("i", self.start_tokens if add_special_tokens else ())
        joints = [_Joint(head=lead, settled=len(tokens))]
        for end in range(self._piece, len(text) + self._piece, self._piece):
            if most is not None and joints[-1].settled > most:
                raise TooManyTokensError
            # Where later text has changed the overlap's tokens, the window before takes over.
            while (window := self._window(joints[-1], text, end)) is None:
                joints.pop()
            del tokens[joints[-1].settled :]
            tokens.fromlist(window.ids[len(joints[-1].overlap) :])
            if end < len(text) and (joint := self._next_joint(window, text, end, len(tokens))):
                joints.append(joint)
        if add_special_tokens:
            tokens += self.end_tokens
        return tokens

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch calls release the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def _window(self, joint: _Joint, text: str, end: int) -> "_Window | None":
        """Tokenizes up to `end`. Returns None unless the tokens begin with the joint's overlap."""
        stop_if_abandoned()
        if min(end, len(text)) - joint.start > LONGEST_WINDOW:
            raise UnbrokenTextError
        shown = joint.head + text[joint.start : end]
        [encoding] = self._tokenizer.encode_batch([shown], add_special_tokens=False)
        window = _Window(joint, shown, encoding, self._margin)
        return window if window.ids[: len(joint.overlap)] == joint.overlap else None

    def _next_joint(self, window: "_Window", text: str, end: int, count: int) -> _Joint | None:
        """Finds a start from which the tokenizer repeats the last two margins of the window.

        The first margin of the three lets it fall in step. The last is left out of the overlap,
        since the text that follows may change it. `count` is the text's tokens up to `end`.
        """
        ids = window.ids
        unsettled = window.margin_before(len(ids))
        repeated = window.margin_before(unsettled)
        first = window.margin_before(repeated)
        if first <= len(window.joint.overlap) or not self._may_join(window, repeated, unsettled):
            return None
        head, start = window.head_for(first), end - len(window.text) + window.offset(first)
        for shifted in (max(0, start + shift) for shift in _SHIFTS):
            probe = self._ids(head + text[shifted:end])
            if probe[repeated - len(ids) :] == ids[repeated:]:
                return _Joint(
                    head=head,
                    start=shifted,
                    overlap=probe[: unsettled - len(ids)],
                    settled=count - len(ids) + unsettled,
                )
        return None

    def _may_join(self, window: "_Window", first: int, last: int) -> bool:
        """Whether two windows that agree on these tokens prove that the whole text has them.

        For BPE they do, since a row of tokens is right if each pair of neighbours is. The others
        weigh a word as a whole, so they need its end. For Unigram, a place that no token can span
        does as well.
        """
        model = self._tokenizer.model
        if isinstance(model, BPE) or window.word(first) != window.word(last):
            return True
        names = (self._tokenizer.id_to_token(token) or "" for token in window.ids[first:last])
        # A name such as <unk> or <0x0A> is not the token's text.
        pairs = (a[-1:] + b[:1] for a, b in pairwise(names) if "<" not in a + b)
        return isinstance(model, Unigram) and any(
            pair not in self._pairs_in_tokens for pair in pairs
        )

    @cached_property
    def _pairs_in_tokens(self) -> set[str]:
        names = map(self._tokenizer.id_to_token, range(self._tokenizer.get_vocab_size()))
        return {a + b for name in names for a, b in pairwise(name or "")}


class _Window:
    """A stretch of text and its tokens. It reads single offsets, as a list of all is slow."""

    def __init__(self, joint: _Joint, text: str, encoding: Encoding, margin: int) -> None:
        self.joint = joint
        self.text = text
        self.ids: list[int] = encoding.ids
        self._encoding = encoding
        self._margin = margin

    def offset(self, index: int) -> int:
        """Returns where the token at this index starts in the text."""
        span = self._encoding.token_to_chars(index)
        return span[0] if span else len(self.text)

    def word(self, index: int) -> int:
        return self._encoding.token_to_word(index) or 0

    def margin_before(self, index: int) -> int:
        return max(
            0, min(index - _MARGIN_TOKENS, self._index_at(self.offset(index) - self._margin))
        )

    def head_for(self, index: int) -> str:
        """Returns the text around the start of this token's word, up to the token at most."""
        word = self._word_start(index)
        first = max(self._word_start(max(0, word - 1)), self.margin_before(word))
        last = min(index, self._index_at(self.offset(word) + self._margin))
        return self.text[self.offset(first) if first else 0 : self.offset(last)]

    def _index_at(self, offset: int) -> int:
        return bisect_left(range(len(self.ids)), offset, key=self.offset)

    def _word_start(self, index: int) -> int:
        return bisect_left(range(index), self.word(index), key=self.word)
