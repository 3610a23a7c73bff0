"""SentencePiece and Tekken vocabularies, which these tests build for themselves."""

import base64
import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from llm.frontend.text.detokenizer import Detokenizer
from llm.frontend.text.vocabulary import Vocabulary
from llm.weights.tokenizer import load_tokenizer

BOS, EOS = 1, 2
TEKKEN_SPECIALS = ["<unk>", "<s>", "</s>", "[INST]"]


def write_sentencepiece(folder, model_type="llama"):
    """Has byte fallback, as Llama 2's and Mistral v3's do."""
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["Nice a b end the cat"] * 5),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            control_symbols=["[INST]"],
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder


def write_tekken(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    pieces = [*(bytes([byte]) for byte in range(256)), b"ca", b"cat", b" \xf0\x9f"]
    tekken = {
        "config": {"pattern": r" ?\w+| ?[^\w\s]+|\s+", "default_num_special_tokens": 4},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": n, "token_str": s} for n, s in enumerate(TEKKEN_SPECIALS)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    return load_tokenizer(write_sentencepiece(tmp_path_factory.mktemp("spm"))).backend_tokenizer


@pytest.fixture(scope="module", params=[write_sentencepiece, write_tekken])
def either(request, tmp_path_factory):
    return load_tokenizer(request.param(tmp_path_factory.mktemp("either"))).backend_tokenizer


def reply(tokenizer, tokens, before=None):
    detokenizer = Detokenizer(tokenizer)
    detokenizer.reset(before)
    return "".join(map(detokenizer.feed, tokens))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_lone_sentencepiece_file_encodes_as_its_own_library_does(tmp_path, model_type):
    tokenizer = load_tokenizer(write_sentencepiece(tmp_path, model_type))
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (BOS, EOS)
    for text in ("Nice  cat\n🦙", " a"):
        assert tokenizer.backend_tokenizer.encode(text).ids == reference.encode(text, add_bos=True)


def test_a_lone_tekken_file_has_its_bos_and_eos(tmp_path):
    tokenizer = load_tokenizer(write_tekken(tmp_path))
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (BOS, EOS)
    cat = len(TEKKEN_SPECIALS) + 257
    assert tokenizer.backend_tokenizer.encode("cat[INST]").ids == [BOS, cat, 3]


@pytest.mark.parametrize("write", [write_sentencepiece, write_tekken])
def test_the_tokenizers_config_can_turn_the_bos_off(tmp_path, write):
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    assert BOS not in load_tokenizer(write(tmp_path)).backend_tokenizer.encode("cat").ids


def test_grammars_and_logprobs_get_each_tokens_bytes(either):
    vocabulary = Vocabulary(either, either.get_vocab_size(), frozenset({EOS}))
    data = b"".join(map(vocabulary.token_bytes, vocabulary.encode("a cat 🦙")))
    assert data.decode().lstrip() == "a cat 🦙"


def test_a_broken_character_is_replaced_and_the_reply_goes_on(byte_fallback):
    tokens = map(byte_fallback.token_to_id, ["▁a", "<0x0A>", "<0xF0>", "▁b"])
    assert reply(byte_fallback, tokens) == "a\n\ufffd b"


@pytest.mark.parametrize("prompt", ["Nice 🦙🦙", "Nice \ufffd", "Nice[INST]"])
@pytest.mark.parametrize("context", range(2, 9))
def test_a_continuation_keeps_its_first_space(either, prompt, context):
    before, whole = either.encode(prompt).ids, either.encode(f"{prompt} end").ids
    expected = either.decode(whole).removeprefix(either.decode(before))
    assert expected.endswith(" end")
    assert reply(either, whole[len(before) :], before[-context:]) == expected


@given(st.text("a é🦙\n\ufffd", max_size=10).map("a{}".format))
def test_text_comes_back_exactly_even_if_it_ends_in_a_replacement_character(either, text):
    for each in (text, f"{text}\ufffd"):
        assert reply(either, [*either.encode(each).ids, EOS, 10_000]) == each


@given(st.binary(max_size=10))
def test_any_bytes_decode_as_utf8_does(either, data):
    first_byte = either.token_to_id("<0x00>") or len(TEKKEN_SPECIALS)
    tokens = [first_byte + byte for byte in b"." + data + b"."]
    assert reply(either, tokens) == f".{data.decode(errors='replace')}."
