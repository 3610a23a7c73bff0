"""Rebuilds a model's tokenizer from a GGUF file's metadata.

transformers can do that too, but it splits text like GPT-2 for any name that it does not know.
"""

from collections.abc import Mapping
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from llm.errors import LoadError, first_line
from llm.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from llm.weights.gguf.vocabulary import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    StoredVocabulary,
    corrupt,
    keys_under,
    read_vocabulary,
)

_SPACE = "▁"  # As SentencePiece spells it.
_LONGEST_PIECE = 512  # SentencePiece's own limit.
_PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")


class _GgufTokenizer(TokenizersBackend):
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        # Passing it as `tokenizer_object` would copy it, which takes seconds.
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def build_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """Returns a transformers tokenizer. Nothing changes it afterwards, so threads may share it."""
    vocabulary, templates = read_vocabulary(metadata), _chat_templates(metadata)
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
        raise corrupt(first_line(error)) from error


def _token_ids(vocabulary: StoredVocabulary) -> dict[str, int]:
    """Leaves out the placeholders at the end, which only pad the embedding."""
    tokens, count = vocabulary.tokens, len(vocabulary.tokens)
    while count > 1 and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    ids = dict(zip(tokens, range(count), strict=False))
    if len(ids) < count:
        twice = next(text for token, text in enumerate(tokens) if ids[text] != token)
        raise corrupt(f"it has the token {twice!r:.40} twice")
    return ids


def _byte_level(vocabulary: StoredVocabulary) -> Tokenizer:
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


def _sentencepiece(vocabulary: StoredVocabulary) -> Tokenizer:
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
    backend: Tokenizer, vocabulary: StoredVocabulary, last: list[normalizers.Normalizer], nfc: bool
) -> None:
    steps: list[normalizers.Normalizer] = []
    if nfc if vocabulary.nfc is None else vocabulary.nfc:
        steps.append(normalizers.NFC())
    if vocabulary.lowercase:
        steps.append(normalizers.Lowercase())
    if steps := steps + last:
        backend.normalizer = normalizers.Sequence(steps)


def _stored_merges(vocabulary: StoredVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    if not vocabulary.merges:
        raise corrupt("it has no merges")
    # tokenizers reports a merge that makes no token, but panics if it is longer than any token.
    longest = max(vocabulary.merges, key=lambda merge: len(merge.encode()))
    if longest.replace(" ", "", 1) not in ids:
        raise corrupt(f"the merge {longest!r:.40} makes no token")
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _implied_merges(vocabulary: StoredVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    texts, kinds = np.array(vocabulary.tokens, dtype=object), np.array(vocabulary.token_type)
    lengths, scores = np.array(list(map(len, vocabulary.tokens))), np.array(vocabulary.scores)
    if lengths.max() > _LONGEST_PIECE:
        raise corrupt(f"it has a token of more than {_LONGEST_PIECE} characters")
    is_joined = kinds == NORMAL
    # Without a tokenizer.model, the converter gives all pieces one score.
    if len(np.unique(scores[is_joined])) == 1:
        scores = -np.arange(len(scores), dtype=float)
    # SentencePiece finds Gemma's runs of whitespace before it joins anything.
    for token in np.flatnonzero(kinds == USER_DEFINED):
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


def _added_tokens(vocabulary: StoredVocabulary) -> list[AddedToken]:
    # Most of Phi's added tokens swallow the whitespace beside them, which no file records.
    is_phi4 = vocabulary.pre == "dbrx" and "<|im_sep|>" in vocabulary.tokens
    is_phi4_mini = vocabulary.pre == "gpt-4o" and "<|tag|>" in vocabulary.tokens
    strips_after = is_phi4_mini or vocabulary.is_phi3
    return [
        AddedToken(
            text,
            special=kind != USER_DEFINED,
            normalized=False,
            lstrip=is_phi4,
            rstrip=is_phi4 or (strips_after and text not in _PHI_KEEPS_SPACE),
        )
        for text, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _named_tokens(vocabulary: StoredVocabulary, add_bos: bool) -> dict[str, str]:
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
        and (name in needed or vocabulary.token_type[token] in (UNKNOWN, CONTROL))
    }


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = keys_under("tokenizer.chat_template.", metadata)
    default: str | None = metadata.get("tokenizer.chat_template")
    templates = named if default is None else {"default": default} | named
    if not all(isinstance(each, str) for each in templates.values()):
        raise corrupt("a chat template is not text")
    return templates if named else default
