import copy
import random
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from llm.frontend.text.detokenizer import Detokenizer
from llm.frontend.text.stop import StopMatcher


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@given(
    st.text("ab\n", max_size=20),
    st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 20)),
)
def test_stops_do_not_depend_on_how_the_text_is_cut(text, stops, cuts):
    matcher, sent = StopMatcher(), ""
    matcher.reset(tuple(stops))
    for start, end in pairwise([0, *sorted(cuts), 20]):
        if not matcher.stopped:
            sent += matcher.feed(text[start:end])
    assert (sent + matcher.flush(), bool(matcher.stopped)) == first_stop(text, stops)


def test_only_a_possible_start_of_a_stop_is_held():
    matcher = StopMatcher()
    matcher.reset(("END",))
    assert [matcher.feed(piece) for piece in ("an E", "N", "ormous")] == ["an ", "", "ENormous"]


@given(st.text("aé 漢😀\n", max_size=12), st.integers(0, 40))
def test_any_run_of_tokens_gives_whole_characters(tokenizer, text, cut):
    tokens = tokenizer.encode(text)
    detokenizer = Detokenizer(tokenizer.backend_tokenizer)
    sent = "".join(map(detokenizer.feed, tokens[:cut]))
    assert sent == tokenizer.decode(tokens[:cut]).removesuffix("\ufffd")
    assert text.startswith(sent)


@given(st.text("a\ufffd😀", max_size=6), st.integers(0, 12))
def test_the_text_before_never_reaches_the_reply(tokenizer, before, cut):
    detokenizer = Detokenizer(tokenizer.backend_tokenizer)
    detokenizer.reset(tokenizer.encode(f"secret {before}")[: 1 + cut])
    assert "".join(map(detokenizer.feed, tokenizer.encode(" cat cat"))) == " cat cat"


def test_a_byte_level_token_reads_the_same_alone_as_after_another(tokenizer):
    direct = tokenizer.backend_tokenizer
    wrapped = copy.deepcopy(direct)
    wrapped.decoder = decoders.Sequence([direct.decoder])  # This one is decoded in context.
    tokens = list(range(direct.get_vocab_size()))
    random.Random(0).shuffle(tokens)
    texts = [list(map(Detokenizer(each).feed, tokens)) for each in (direct, wrapped)]
    assert isinstance(direct.decoder, decoders.ByteLevel)
    assert texts[0] == texts[1]


def test_a_long_run_of_broken_characters_is_not_held(tokenizer):
    detokenizer = Detokenizer(tokenizer.backend_tokenizer)
    assert "".join(map(detokenizer.feed, tokenizer.encode("😀")[:1] * 65)) == "\ufffd" * 64
