"""Text that is tokenized or decoded in small pieces gives what one call for all of it gives."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from llm.frontend.text import pieces
from llm.frontend.text.bulk_decode import decoded_pieces
from llm.frontend.text.pieces import PieceEncoder, TooManyTokensError, UnbrokenTextError
from tests.support.tokenizer_kinds import BPE_KINDS, KINDS, LONGEST_TOKEN, runs, tokenizer_of

MARGIN = 3 * LONGEST_TOKEN
PIECE = 6 * MARGIN
WINDOW = 4 * PIECE
# It groups digits from the right, so that the last of a run decides on the first.
GROUPS_FROM_THE_RIGHT = "tekken-num3"


class Watched:
    """A tokenizer that notes the length of each text that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        found = getattr(self._tokenizer, name)

        def noting(inputs, **options):
            self.lengths += map(len, inputs)
            return found(inputs, **options)

        return noting if "_batch" in name else found


def in_pieces(tokenizer, text, piece=PIECE, **options):
    return PieceEncoder(tokenizer, piece, MARGIN).encode(text, **options).tolist()


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_WINDOW", WINDOW)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_of_the_whole(kind):
    tokenizer = tokenizer_of(kind)
    for seed in range(40):
        text, wraps, lead = runs(f"{kind} {seed}", 12, 400), seed % 2 == 0, "\n" * (seed % 3)
        tokens = in_pieces(tokenizer, text, PIECE + seed, add_special_tokens=wraps, lead=lead)
        assert tokens == tokenizer.encode(lead + text, add_special_tokens=wraps).ids, seed


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("qwen2", "a" + "\u0301" * 1000 + "\u0323"),  # Normalizing moves the last mark first.
        ("gpt-2", "a" + " " * 1000 + "<left>"),
        ("gpt-2", "<right>" + " " * 1000 + "a"),
        (GROUPS_FROM_THE_RIGHT, "12" * 500 + "0"),
        ("wordpiece", "ab" * 500),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_one_end_of_a_long_run_may_decide_on_the_other(kind, text):
    tokenizer = tokenizer_of(kind)
    for piece in range(PIECE, PIECE + 6):
        assert in_pieces(tokenizer, text, piece) == tokenizer.encode(text).ids[1:-1]


@pytest.mark.parametrize(
    ("kind", "merge", "text"),
    [
        ("llama-bpe", "ĊĠ", "a\n" + " " * 1000 + "\n"),  # The last line break joins the first.
        ("llama-bpe", "ĊĠ", "!" + "\n" * 1000 + "  \n"),  # The line breaks belong to the symbol.
        ("llama-bpe", "12", "0" * 1000 + "12" * 9),  # The zeros show no groups of three.
        ("gpt-4o", "¢A", "漢" + "A" * 1000 + "a"),  # The small letter keeps the word whole.
    ],
    ids=["spaces", "line breaks", "digits", "capitals"],
)
def test_one_end_of_a_long_word_may_decide_on_a_merge_at_the_other(kind, merge, text):
    """With a single merge, windows agree elsewhere even if they split the text wrongly."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), merge]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge)]))
    tokenizer.pre_tokenizer = tokenizer_of(kind).pre_tokenizer
    for piece in range(PIECE, PIECE + 6):
        assert in_pieces(tokenizer, text, piece) == tokenizer.encode(text).ids


@pytest.mark.parametrize("kind", [kind for kind in BPE_KINDS if kind != GROUPS_FROM_THE_RIGHT])
def test_bpe_cuts_a_run_of_any_length(kind, small_windows):
    tokenizer = tokenizer_of(kind)
    for unit in (" ", "\n", " \n", "a", "0", "12", "漢", "🦙", "ж", "<s>"):
        text = f"Hi.\n{unit * 2 * WINDOW}<s> ok"
        assert in_pieces(tokenizer, text) == tokenizer.encode(text).ids[1:-1], unit


@pytest.mark.parametrize("kind", ["unigram", "unigram without words", "wordpiece"])
def test_a_run_that_cannot_be_cut_is_refused_and_words_are_not(kind, small_windows):
    tokenizer, words = Watched(tokenizer_of(kind)), "the 漢字 12/ab. " * WINDOW
    assert in_pieces(tokenizer, words) == tokenizer.encode(words).ids[1:-1]
    with pytest.raises(UnbrokenTextError):
        in_pieces(tokenizer, "a" * 100 * WINDOW)
    assert max(tokenizer.lengths) < 2 * WINDOW


def test_the_longest_run_that_is_promised_always_fits():
    tokenizer = tokenizer_of("wordpiece")
    for before in (1, pieces.PIECE_CHARACTERS - 2000):
        text = f"{'a ' * (before // 2)}{'a' * pieces.LONGEST_RUN}{' b' * pieces.PIECE_CHARACTERS}"
        assert PieceEncoder(tokenizer).encode(text).tolist() == tokenizer.encode(text).ids[1:-1]


def test_a_short_text_takes_one_call():
    tokenizer = Watched(tokenizer_of("gpt-2"))
    in_pieces(tokenizer, "a" * PIECE)
    assert tokenizer.lengths == [PIECE]


def test_tokenizing_stops_soon_after_the_most_tokens_and_never_before():
    tokenizer, text = Watched(tokenizer_of("gpt-2")), "1 " * 1000
    count = len(in_pieces(tokenizer, text))
    assert len(in_pieces(tokenizer, text, most=count)) == count
    whole, tokenizer.lengths = sum(tokenizer.lengths) // 2, []
    with pytest.raises(TooManyTokensError):
        in_pieces(tokenizer, text * 100, most=count)
    assert sum(tokenizer.lengths) < 1.5 * whole


@pytest.mark.parametrize("kind", ["gpt-2", "first space", "unigram", "wordpiece"])
def test_pieces_decode_to_the_text_of_the_whole(kind):
    """Stray tokens break characters, and some ids have no token."""
    tokenizer = tokenizer_of(kind)
    for seed in range(100):
        rng = random.Random(seed)
        strays = [*rng.sample(range(tokenizer.get_vocab_size()), 5), tokenizer.get_vocab_size()]
        tokens = tokenizer.encode(runs(seed, 12, 20)).ids
        tokens = [rng.choice(strays) if rng.random() < 0.1 else token for token in tokens]
        text = "".join(decoded_pieces(tokenizer, np.array(tokens, np.int32), 1 + seed % 20))
        assert text == tokenizer.decode(tokens, skip_special_tokens=False), seed


def test_characters_that_span_tokens_are_decoded_in_pieces_too():
    tokenizer = Watched(tokenizer_of("gpt-2"))
    tokens = np.array(tokenizer.encode("𐍈" * 500).ids[1:-1], np.int32)
    assert "".join(decoded_pieces(tokenizer, tokens, 21)) == "𐍈" * 500
    assert max(tokenizer.lengths) < 42
