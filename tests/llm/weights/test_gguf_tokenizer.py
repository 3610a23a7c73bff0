"""A tokenizer that is rebuilt from a GGUF file gives the original's tokens.

With GGUF_VOCABULARIES set to the `models` folder of llama.cpp, its vocabularies are tested too.
"""

import io
import json
import logging
import os
import random
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from llm.errors import LoadError
from llm.frontend.text.vocabulary import Vocabulary
from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.generation import generation_config
from llm.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from llm.weights.gguf.tokenizer import build_tokenizer
from tests.support.models import GRANITE, GRANITE_MOE, SMOL

FOLDER = os.environ.get("GGUF_VOCABULARIES")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
FRAGMENTS = [
    *("the", " tokens", "Hello", "camelCaseHTTP", "I'm", "WE'LL", "don't", "x_1", "/", "//", ".py"),
    *("def f(x):", "    return", "});", "#", "...", " $", "1", "22", "1234567", "3.14", "٣²"),
    *(" ", "  ", " " * 17, " " * 40, "\t", "\t\t", "\n", "\n\n\n", "\r\n", " \n", "\xa0", "\u3000"),
    *("我想在", "かいしゃ", "한국어", "Привет", " Việt", "é", "e\u0301", "हिन्दी", "ไทย", "。", "“"),
    *("🦙", "👩\u200d👩\u200d👧", "✅", "\x00", "\ufffd"),
]


def hard_texts(*more, count=300):
    rng, fragments = random.Random(0), FRAGMENTS + list(more)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 12))) for _ in range(count)]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def small(*added, kind=CONTROL, **changes):
    """A byte-level vocabulary, with one merge and the `added` tokens from id 257 on."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", *added]
    kinds = [NORMAL] * 257 + [kind] * len(added)
    usual = keys(model="gpt2", pre="gpt-2", tokens=tokens, token_type=kinds, merges=["a b"])
    return usual | keys(**changes)


def pieces(metadata, text):
    return build_tokenizer(metadata).backend_tokenizer.encode(text).tokens


@pytest.mark.parametrize(
    ("model", "architecture", "pre"),
    [
        (SMOL, "llama", "smollm"),
        pytest.param(GRANITE, "granite", "dbrx", marks=pytest.mark.slow),
        pytest.param(GRANITE_MOE, "granitemoe", "refact", marks=pytest.mark.slow),
        pytest.param("openai-community/gpt2", "gpt2", "gpt-2", marks=pytest.mark.slow),
    ],
)
def test_a_real_byte_level_tokenizer(model, architecture, pre):
    source = Path(hf_hub_download(model, "tokenizer.json")).read_text()
    original, stored = Tokenizer.from_str(source), json.loads(source)["model"]["merges"]
    added, size = original.get_added_tokens_decoder(), original.get_vocab_size()
    kinds = {token: CONTROL if each.special else USER_DEFINED for token, each in added.items()}
    metadata = keys(
        model="gpt2",
        pre=pre,
        tokens=[*map(original.id_to_token, range(size)), f"[PAD{size}]"],
        token_type=[*(kinds.get(token, NORMAL) for token in range(size)), UNUSED],
        merges=[each if isinstance(each, str) else " ".join(each) for each in stored],
    )
    ours = build_tokenizer(metadata | {"general.architecture": architecture}).backend_tokenizer
    assert ours.get_vocab_size() == size
    for text in hard_texts(*[each.content for each in added.values()][:20]):
        tokens = original.encode(text).ids
        assert ours.encode(text).ids == tokens
        assert ours.decode(tokens) == original.decode(tokens)


@pytest.mark.parametrize("like", ["llama", "gemma"])
def test_a_sentencepiece_model(like):
    runs = [each * length for each in "▁\n" for length in range(2, 32)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([each.replace("\0", "") for each in hard_texts()]),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        character_coverage=0.98,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=like == "llama",
        add_dummy_prefix=like == "llama",
        user_defined_symbols=runs if like == "gemma" else [],
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = original.id_to_piece(list(range(700)))
    scores, kinds = original.get_score(list(range(700))), [UNKNOWN, CONTROL, CONTROL]
    kinds += [BYTE if original.is_byte(token) else NORMAL for token in range(3, 700)]
    for token in map(tokens.index, runs if like == "gemma" else []):
        tokens[token] = tokens[token].replace("▁", " ")
        scores[token], kinds[token] = -1000.0, USER_DEFINED
    metadata = keys(model="llama", tokens=tokens, scores=scores, token_type=kinds)
    ours = build_tokenizer(metadata | keys(add_space_prefix=like == "llama")).backend_tokenizer
    vocabulary = Vocabulary(ours, 700, frozenset([2]))
    for text in hard_texts():
        # Like transformers, we add no space to a text that starts with one.
        text = "a" + text if like == "llama" else text
        found = ours.encode(text).ids
        assert found == original.encode(text, add_bos=True)
        assert ours.decode(found) == text
        assert b"".join(map(vocabulary.token_bytes, found[1:])).endswith(text.encode())


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_text_is_split_as_transformers_splits_it(name):
    [pattern] = PRE_TOKENIZERS[name].patterns
    ours, theirs = (
        pre_tokenizers.Split(Regex(each), "isolated")
        for each in (pattern, GGUF_PRE_TOKENIZER_SPLITS[name])
    )
    for text in hard_texts():
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def test_every_pre_tokenizer_keeps_the_text():
    text = "".join(FRAGMENTS).replace("e\u0301", "")
    for name in PRE_TOKENIZERS:
        ours = build_tokenizer(small(pre=name))
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        (small("<b>", bos_token_id=257), "ab", ["ab"]),
        (small("<b>", bos_token_id=257, add_bos_token=True), "ab", ["<b>", "ab"]),
        (small("<b>", bos_token_id=257, pre="llama-bpe"), "ab", ["<b>", "ab"]),
        (small("<b>", bos_token_id=257, pre="llama-bpe", add_bos_token=False), "ab", ["ab"]),
        (small("<e>", eos_token_id=257, add_eos_token=True), "ab", ["ab", "<e>"]),
        (small(bos_token_id=64, padding_token_id=2**32 - 1), "ab", ["ab"]),
        (small("abc", kind=NORMAL), "abc", ["ab", "c"]),
        (small("abc", kind=NORMAL, pre="tekken"), "abc", ["abc"]),
        (small(pre="qwen2"), "e\u0301", ["Ã", "©"]),
        (small(pre="qwen2", **{"normalizer.nfc": False}), "e\u0301", ["e", "Ì", "ģ"]),
        (small("<|im_sep|>", pre="dbrx"), "a <|im_sep|>\nb", ["a", " <|im_sep|>\n", "b"]),
        (small("<start_of_turn>", kind=NORMAL), "<start_of_turn>", ["<start_of_turn>"]),
    ],
)
def test_the_settings_of_a_file_are_honoured(metadata, text, expected):
    assert pieces(metadata, text) == expected


def test_only_control_tokens_are_special():
    metadata = small("<|im_end|>", "<think>", "[PAD259]", eos_token_id=257)
    metadata["tokenizer.ggml.token_type"][258:] = [USER_DEFINED] * 2
    ours = build_tokenizer(metadata)
    vocabulary = Vocabulary(ours.backend_tokenizer, 260, frozenset([257]))
    assert vocabulary.added_tokens == {"<|im_end|>": 257, "<think>": 258}
    assert vocabulary.special_tokens == {ours.eos_token: ours.eos_token_id}
    assert (len(ours), vocabulary.token_bytes(256)) == (259, b"ab")


def test_named_chat_templates():
    metadata = small("<e>", eos_token_id=257) | {"tokenizer.chat_template": "plain{{ eos_token }}"}
    chat = {"conversation": [{"role": "user", "content": "a"}], "tokenize": False}
    assert build_tokenizer(metadata).apply_chat_template(**chat, tools=[{}]) == "plain<e>"
    ours = build_tokenizer(metadata | {"tokenizer.chat_template.tool_use": "tools"})
    assert ours.apply_chat_template(**chat) == "plain<e>"
    assert ours.apply_chat_template(**chat, tools=[{}]) == "tools"


@pytest.mark.parametrize(
    ("metadata", "ends"),
    [
        (small("<x>", "<y>", "<z>", eos_token_id=259, eot_token_id=258), [259, 258]),
        (small("<|eot_id|>", "<|python_tag|>", "<|eom_id|>"), [257, 259]),
        (small("<|end|>", "<|user|>"), [257]),
        (small("<|end|>", "<|return|>", "<|call|>"), [258, 259]),
        (small("</s>", "<|im_end|>", kind=USER_DEFINED), [258]),
        (small("</s>", "<eos>", kind=NORMAL), []),
    ],
)
def test_end_tokens(metadata, ends):
    assert generation_config(metadata) == {"eos_token_id": ends}


def test_sampling_defaults(caplog):
    given = {"temp": 0.699999988079071, "top_k": 20, "penalty_repeat": 1.5, "mirostat": 2}
    with caplog.at_level(logging.WARNING, "llm"):
        config = generation_config(small() | {f"general.sampling.{k}": v for k, v in given.items()})
    expected = {"eos_token_id": [], "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}
    assert config == expected
    assert "sets general.sampling.mirostat, which hotslot does not apply" in caplog.text


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "has no tokenizer"),
        (small(model="bert"), "kind of tokenizer, 'bert'"),
        (small(pre="new\nkind"), r"pre-tokenizer, 'new\\nkind'"),
        (small(pre="default"), "does not name its pre-tokenizer"),
        (small(tokens=7), "Expected `array`.*tokenizer.ggml.tokens"),
        (small(token_type=[1]), "another number of scores or token types"),
        (small(eos_token_id=257), "eos_token_id is 257, but it has 257 tokens"),
        (small("ab"), "the token 'ab' twice"),
        (small(merges=[]), "no merges"),
        (small(merges=["ab ab"]), "the merge 'ab ab' makes no token"),
        (small(merges=["a b", "a c"]), "ac"),
        (small("a" * 513, model="llama"), "more than 512 characters"),
        (small() | {"tokenizer.chat_template": 1}, "template is not text"),
    ],
)
def test_a_faulty_vocabulary_is_refused(metadata, cause):
    with pytest.raises(LoadError, match=cause):
        build_tokenizer(metadata)


@pytest.mark.skipif(not FOLDER, reason="GGUF_VOCABULARIES is not set")
@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "deepseek-llm", "gemma-4", "gemma-3", "gpt-2", "mpt"),
        *("llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_the_vocabularies_of_llama_cpp(name):
    path = Path(FOLDER, f"ggml-vocab-{name.replace('gemma-3', 'gemma-4')}.gguf")
    metadata = dict(GgufFile(path).metadata)
    if name == "qwen35":  # Its expected tokens were made without the original's normalizer.
        metadata["tokenizer.ggml.normalizer.nfc"] = False
    if name == "gemma-3":  # It has Gemma 4's pieces, in a file without merges.
        tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
        for token, text in enumerate(tokens):
            if text != "▁" and not text.strip("▁\t\n"):
                tokens[token], kinds[token] = text.replace("▁", " "), USER_DEFINED
        metadata |= keys(model="llama", merges=[])
    ours = build_tokenizer(metadata).backend_tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, expected, strict=False):
        if name == "llama-spm" and text.startswith(" "):  # transformers adds no second space.
            text = " " + text
        assert ours.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
    vocabulary = Vocabulary(ours, ours.get_vocab_size(), frozenset())
    assert b"".join(map(vocabulary.token_bytes, vocabulary.encode("a 🦙"))).endswith(
        "a 🦙".encode()
    )
