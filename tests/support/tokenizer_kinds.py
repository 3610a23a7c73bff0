"""A small tokenizer of each kind, and texts made of the long runs that are hardest to cut."""

import json
import random
from functools import cache

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from llm.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

LONGEST_TOKEN = 8
_UNITS = [
    *" \n\t01aAb!/.é漢字🦙\u0301\u0323\ufffd",
    *(
        "\r\n",
        " \n",
        "ab",
        "Ab",
        "1 ",
        " the",
        "'s",
        "12",
        "a漢",
        "<s>",
        "<left>",
        "<right>",
        "<le",
    ),
]
_UNKNOWN = "ж𐍈"  # No vocabulary has learnt these.
_BYTE_LEVEL = {each: name for name, each in reversed(PRE_TOKENIZERS.items())}.values()
_SENTENCEPIECE = ["first space", "every space", "prepended space", "no space"]
BPE_KINDS = [*_BYTE_LEVEL, "trimmed offsets", *_SENTENCEPIECE]
KINDS = [*BPE_KINDS, "unigram", "unigram without words", "wordpiece"]


def runs(seed, count, longest, units=(*_UNITS, *_UNKNOWN)):
    """Joins runs of a few units. Most are short, and some have up to `longest` repeats."""
    rng = random.Random(seed)
    chosen = rng.sample(units, rng.choice([2, 3, 5, len(units)]))
    lengths = (rng.randint(1, rng.choice([1, 1, 4, 20, longest])) for _ in range(count))
    return "".join(rng.choice(chosen) * length for length in lengths)


@cache
def tokenizer_of(kind):
    if kind in _SENTENCEPIECE:
        tokenizer = _sentencepiece(kind)
    elif kind.startswith("unigram"):
        tokenizer = _unigram(has_words=kind == "unigram")
    else:
        tokenizer = _wordpiece() if kind == "wordpiece" else _byte_level(kind)
    stripping = [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)]
    tokenizer.add_special_tokens(["<s>", "</s>", *stripping])
    ends = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "</s>")]
    steps = [processors.ByteLevel(trim_offsets=True)] if kind == "trimmed offsets" else []
    wrapping = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    tokenizer.post_processor = processors.Sequence([*steps, wrapping])
    return tokenizer


def _trained(tokenizer, trainer, **options):
    corpus = [runs(seed, 30, 20, _UNITS[:-4]) for seed in range(60)]
    tokenizer.train_from_iterator(corpus, trainer(vocab_size=700, show_progress=False, **options))
    return tokenizer


def _byte_level(kind):
    pre = PRE_TOKENIZERS.get(kind)
    tokenizer = Tokenizer(models.BPE(ignore_merges=bool(pre and pre.ignore_merges)))
    tokenizer.decoder = decoders.ByteLevel()
    # It learns without a regex, so that its merges span words and a wrong split shows.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    _trained(
        tokenizer, trainers.BpeTrainer, initial_alphabet=alphabet, max_token_length=LONGEST_TOKEN
    )
    if not pre:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        return tokenizer
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.normalizer = normalizers.NFC() if pre.nfc else None
    return tokenizer


def _sentencepiece(kind):
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    if kind == "prepended space":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif kind == "no space":
        tokenizer.normalizer = spaces
    else:
        scheme = "first" if kind == "first space" else "always"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    _trained(tokenizer, trainers.BpeTrainer, max_token_length=LONGEST_TOKEN)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(saved))


def _unigram(has_words):
    """Its trainer gives other scores on each run, so it takes a BPE's tokens, with many ties."""
    names = sorted(name for name in tokenizer_of("no space").get_vocab() if "<" not in name)
    scores = [(name, -4 - random.Random(name).randrange(24) / 8) for name in names]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *scores], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=has_words)
    tokenizer.decoder = decoders.Metaspace()
    if has_words:
        collapse = normalizers.Replace(Regex(" {2,}"), " ")
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), collapse])
    return tokenizer


def _wordpiece():
    pieces = [*"01ab!/.'s漢字e🦙", "ab", "aa", "the", "12", "000"]
    names = ["[UNK]", *pieces, *(f"##{piece}" for piece in pieces)]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
