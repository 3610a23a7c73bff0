"""Rebuilds a model's tokenizer, end tokens and sampling defaults from a GGUF file's metadata.

transformers can read these too, but it splits text like GPT-2 for any name that it does not know.
"""

import logging
from collections.abc import Mapping
from itertools import repeat
from operator import itemgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct, field
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from llm.errors import LoadError, first_line
from llm.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "▁"  # As SentencePiece spells it.
_LONGEST_PIECE = 512  # SentencePiece's own limit.
# A file has room for only three end tokens, and often names one. llama.cpp knows these by name.
_END_NAMES = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|eot|>", "<|eom|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "</s>"),
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "[e~[", "<｜end▁of▁sentence｜>"),
    }
)
# Some files of Gemma call these ordinary text.
_ALWAYS_CONTROL = ("<start_of_turn>", "<end_of_turn>")
_PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED_SAMPLING = (
    "general.sampling.mirostat",
    "general.sampling.xtc_probability",
    "tokenizer.ggml.suppress_tokens",
)

_Id = Annotated[int, Meta(ge=0)] | None


class _Vocabulary(Struct):
    """The keys under `tokenizer.ggml`."""

    model: str
    tokens: Annotated[list[str], Meta(min_length=1)]
    token_type: list[Annotated[int, Meta(ge=0, le=_BYTE)]] = []
    scores: list[float] = []
    merges: list[str] = []
    pre: str = "default"
    bos_token_id: _Id = None
    eos_token_id: _Id = None
    eot_token_id: _Id = None
    eom_token_id: _Id = None
    unknown_token_id: _Id = None
    padding_token_id: _Id = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    nfc: bool | None = field(default=None, name="normalizer.nfc")
    lowercase: bool = field(default=False, name="normalizer.lowercase")
    prepend_scheme: Literal["first", "always", "never"] = field(
        default="first", name="metaspace.prepend_scheme"
    )

    @property
    def is_gemma4(self) -> bool:
        return "gemma4" in (self.model, self.pre)

    @property
    def is_phi3(self) -> bool:
        return self.model == "llama" and "<|placeholder1|>" in self.tokens


class _GgufTokenizer(TokenizersBackend):
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        # Passing it as `tokenizer_object` would copy it, which takes seconds.
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def build_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """Returns a transformers tokenizer. Nothing changes it afterwards, so threads may share it."""
    vocabulary, templates = _read_vocabulary(metadata), _chat_templates(metadata)
    is_byte_level = vocabulary.model == "gpt2" and not vocabulary.is_gemma4
    try:
        backend = _byte_level(vocabulary) if is_byte_level else _sentencepiece(vocabulary)
        backend.add_tokens(_added_tokens(vocabulary))
        add_bos = vocabulary.add_bos_token
        if add_bos is None:
            add_bos = not is_byte_level or PRE_TOKENIZERS[vocabulary.pre].add_bos
        return _GgufTokenizer(
            backend,
            chat_template=templates,
            add_bos_token=add_bos,
            add_eos_token=vocabulary.add_eos_token,
            **_named_tokens(vocabulary, add_bos),
        )
    except LoadError:
        raise
    except Exception as error:  # tokenizers raises no narrower kind.
        raise _corrupt(first_line(error)) from error


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the model's generation_config.json would hold."""
    config: dict[str, Any] = {"eos_token_id": _end_tokens(_read_vocabulary(metadata))}
    for key, name in _SAMPLING.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            # The file holds float32, in which 0.7 is 0.699999988.
            config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
    if unsupported := [key for key in _UNSUPPORTED_SAMPLING if metadata.get(key)]:
        log.warning("The GGUF file sets %s, which hotslot does not apply", ", ".join(unsupported))
    return config


def _read_vocabulary(metadata: Mapping[str, Any]) -> _Vocabulary:
    given = _under("tokenizer.ggml.", metadata)
    if (model := given.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise LoadError(
            "the GGUF file has no tokenizer"
            if model in (None, "none", "no_vocab")
            else f"hotslot lacks the GGUF file's kind of tokenizer, {model!r:.40}"
        )
    if model == "llama":
        given = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | given
    # Granite 3 has StarCoder's vocabulary and name, but does not split off digits first.
    is_granite = metadata.get("general.architecture") in ("granite", "granitemoe")
    if is_granite and given.get("pre") == "refact":
        given["pre"] = "gpt-2"
    # A missing token is sometimes written as -1, in an unsigned number.
    given = {key: value for key, value in given.items() if value not in (-1, 2**32 - 1)}
    try:
        vocabulary = msgspec.convert(given, _Vocabulary)
    except msgspec.ValidationError as error:
        raise _corrupt(first_line(error).replace("$.", "tokenizer.ggml.")) from error
    count = len(vocabulary.tokens)
    vocabulary.token_type = vocabulary.token_type or [_NORMAL] * count
    vocabulary.scores = vocabulary.scores or [0.0] * count
    if not len(vocabulary.token_type) == len(vocabulary.scores) == count:
        raise _corrupt(f"it has {count} tokens, but another number of scores or token types")
    for key in vocabulary.__struct_fields__:
        if key.endswith("_token_id") and (getattr(vocabulary, key) or 0) >= count:
            raise _corrupt(f"{key} is {given[key]}, but it has {count} tokens")
    _restore_tokens(vocabulary)
    return vocabulary


def _restore_tokens(vocabulary: _Vocabulary) -> None:
    """Undoes what llama.cpp's converter changes."""
    tokens, kinds = vocabulary.tokens, vocabulary.token_type
    for token in [token for token, kind in enumerate(kinds) if kind != _NORMAL]:
        text = tokens[token]
        if text == f"[PAD{token}]":
            kinds[token] = _UNUSED
        elif vocabulary.is_gemma4 and kinds[token] == _USER_DEFINED:
            kinds[token] = _CONTROL
    for text in _ALWAYS_CONTROL:
        if text in tokens:
            kinds[tokens.index(text)] = _CONTROL


def _token_ids(vocabulary: _Vocabulary) -> dict[str, int]:
    """Leaves out the placeholders at the end, which only pad the embedding."""
    tokens, count = vocabulary.tokens, len(vocabulary.tokens)
    while count > 1 and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    ids = dict(zip(tokens, range(count), strict=False))
    if len(ids) < count:
        twice = next(text for token, text in enumerate(tokens) if ids[text] != token)
        raise _corrupt(f"it has the token {twice!r:.40} twice")
    return ids


def _byte_level(vocabulary: _Vocabulary) -> Tokenizer:
    if not (pre := PRE_TOKENIZERS.get(vocabulary.pre)):
        raise LoadError(
            "the GGUF file does not name its pre-tokenizer; get one that was converted since 2024"
            if vocabulary.pre == "default"
            else f"hotslot lacks the GGUF file's pre-tokenizer, {vocabulary.pre!r:.40}"
        )
    ids = _token_ids(vocabulary)
    backend = Tokenizer(BPE(ids, _stored_merges(vocabulary, ids), ignore_merges=pre.ignore_merges))
    _set_normalizer(backend, vocabulary, [], nfc=pre.nfc)
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    ids, unknown = _token_ids(vocabulary), vocabulary.unknown_token_id
    # The converter writes Gemma's runs of spaces as they are typed.
    for length in range(2, _LONGEST_PIECE):
        if (text := " " * length) in ids and (spelled := _SPACE * length) not in ids:
            ids[spelled] = ids.pop(text)
            vocabulary.tokens[ids[spelled]] = spelled
    find_merges = _stored_merges if vocabulary.is_gemma4 else _implied_merges
    model = BPE(
        ids,
        find_merges(vocabulary, ids),
        unk_token=None if unknown is None else vocabulary.tokens[unknown],
        fuse_unk=True,
        byte_fallback=True,
    )
    backend = Tokenizer(model)
    adds_space = vocabulary.add_space_prefix is not False and vocabulary.prepend_scheme != "never"
    adds_space = adds_space and not vocabulary.is_gemma4
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    if adds_space and vocabulary.is_phi3:
        steps.insert(0, normalizers.Prepend(_SPACE))
    elif adds_space:
        steps.clear()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, vocabulary.prepend_scheme, False)
    _set_normalizer(backend, vocabulary, steps, nfc=False)
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend


def _set_normalizer(
    backend: Tokenizer, vocabulary: _Vocabulary, last: list[normalizers.Normalizer], nfc: bool
) -> None:
    steps: list[normalizers.Normalizer] = []
    if nfc if vocabulary.nfc is None else vocabulary.nfc:
        steps.append(normalizers.NFC())
    if vocabulary.lowercase:
        steps.append(normalizers.Lowercase())
    if steps := steps + last:
        backend.normalizer = normalizers.Sequence(steps)


def _stored_merges(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    if not vocabulary.merges:
        raise _corrupt("it has no merges")
    # tokenizers reports a merge that makes no token, but panics if it is longer than any token.
    longest = max(vocabulary.merges, key=lambda merge: len(merge.encode()))
    if longest.replace(" ", "", 1) not in ids:
        raise _corrupt(f"the merge {longest!r:.40} makes no token")
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _implied_merges(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    texts, kinds = np.array(vocabulary.tokens, dtype=object), np.array(vocabulary.token_type)
    lengths, scores = np.array(list(map(len, vocabulary.tokens))), np.array(vocabulary.scores)
    if lengths.max() > _LONGEST_PIECE:
        raise _corrupt(f"it has a token of more than {_LONGEST_PIECE} characters")
    is_joined = kinds == _NORMAL
    # Without a tokenizer.model, the converter gives all pieces one score.
    if len(np.unique(scores[is_joined])) == 1:
        scores = -np.arange(len(scores), dtype=float)
    # SentencePiece finds Gemma's runs of whitespace before it joins anything.
    for token in np.flatnonzero(kinds == _USER_DEFINED):
        if not texts[token].strip(_SPACE + "\t\n"):
            is_joined[token], scores[token] = True, np.inf

    def ids_of(part: slice, pieces: np.ndarray) -> np.ndarray:
        return np.fromiter(map(ids.get, map(itemgetter(part), texts[pieces]), repeat(-1)), int)

    # Gemma has 1.5 million places to cut a piece, too many for a loop in Python.
    pieces, found = np.flatnonzero(is_joined), []
    for cut in range(1, lengths.max() + 2):
        pieces = pieces[lengths[pieces] > cut]
        lefts = ids_of(slice(cut), pieces)
        some, lefts = pieces[lefts >= 0], lefts[lefts >= 0]
        rights = ids_of(slice(cut, None), some)
        found.append(np.stack([some, lefts, rights])[:, rights >= 0])
    joined, lefts, rights = np.concatenate(found, axis=1)
    # Among equal scores the leftmost pair wins, so a run keeps growing from its start.
    order = np.lexsort((-lengths[rights], -lengths[lefts], -scores[joined]))
    return list(zip(texts[lefts[order]], texts[rights[order]], strict=True))


def _added_tokens(vocabulary: _Vocabulary) -> list[AddedToken]:
    # Most of Phi's added tokens swallow the whitespace beside them, which no file records.
    is_phi4 = vocabulary.pre == "dbrx" and "<|im_sep|>" in vocabulary.tokens
    is_phi4_mini = vocabulary.pre == "gpt-4o" and "<|tag|>" in vocabulary.tokens
    strips_after = is_phi4_mini or vocabulary.is_phi3
    return [
        AddedToken(
            text,
            special=kind != _USER_DEFINED,
            normalized=False,
            lstrip=is_phi4,
            rstrip=is_phi4 or (strips_after and text not in _PHI_KEEPS_SPACE),
        )
        for text, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _named_tokens(vocabulary: _Vocabulary, add_bos: bool) -> dict[str, str]:
    """Naming a token makes it special, so ordinary text is named only if it must be."""
    named = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    needed = ("bos_token", "eos_token") if add_bos else ("eos_token",)
    return {
        name: vocabulary.tokens[token]
        for name, token in named.items()
        if token is not None
        and (name in needed or vocabulary.token_type[token] in (_UNKNOWN, _CONTROL))
    }


def _end_tokens(vocabulary: _Vocabulary) -> list[int]:
    kinds = vocabulary.token_type
    found = {
        text: token
        for token, text in enumerate(vocabulary.tokens)
        # In Gemma, </s> is an added token for HTML.
        if text in _END_NAMES
        and (kinds[token] == _CONTROL or (kinds[token] == _USER_DEFINED and text != "</s>"))
    }
    # In gpt-oss and Solar, <|end|> closes a message, and the reply goes on.
    if found.keys() & {"<|call|>", "<|calls|>"}:
        found.pop("<|end|>", None)
    stated = (vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id)
    return list(dict.fromkeys(each for each in (*stated, *found.values()) if each is not None))


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = _under("tokenizer.chat_template.", metadata)
    default: str | None = metadata.get("tokenizer.chat_template")
    templates = named if default is None else {"default": default} | named
    if not all(isinstance(each, str) for each in templates.values()):
        raise _corrupt("a chat template is not text")
    return templates if named else default


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def _corrupt(cause: str) -> LoadError:
    return LoadError(f"the GGUF file's tokenizer is corrupt: {cause}")
