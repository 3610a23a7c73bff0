"""Reads and checks the keys under `tokenizer.ggml`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from llm.errors import LoadError, first_line

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# Some files of Gemma call these ordinary text.
_ALWAYS_CONTROL = ("<start_of_turn>", "<end_of_turn>")

_Id = Annotated[int, Meta(ge=0)] | None


class StoredVocabulary(Struct):
    model: str
    tokens: Annotated[list[str], Meta(min_length=1)]
    token_type: list[Annotated[int, Meta(ge=0, le=BYTE)]] = []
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


def read_vocabulary(metadata: Mapping[str, Any]) -> StoredVocabulary:
    given = keys_under("tokenizer.ggml.", metadata)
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
        vocabulary = msgspec.convert(given, StoredVocabulary)
    except msgspec.ValidationError as error:
        raise corrupt(first_line(error).replace("$.", "tokenizer.ggml.")) from error
    count = len(vocabulary.tokens)
    vocabulary.token_type = vocabulary.token_type or [NORMAL] * count
    vocabulary.scores = vocabulary.scores or [0.0] * count
    if not len(vocabulary.token_type) == len(vocabulary.scores) == count:
        raise corrupt(f"it has {count} tokens, but another number of scores or token types")
    for key in vocabulary.__struct_fields__:
        if key.endswith("_token_id") and (getattr(vocabulary, key) or 0) >= count:
            raise corrupt(f"{key} is {given[key]}, but it has {count} tokens")
    _restore_tokens(vocabulary)
    return vocabulary


def _restore_tokens(vocabulary: StoredVocabulary) -> None:
    """Undoes what llama.cpp's converter changes."""
    tokens, kinds = vocabulary.tokens, vocabulary.token_type
    for token in [token for token, kind in enumerate(kinds) if kind != NORMAL]:
        text = tokens[token]
        if text == f"[PAD{token}]":
            kinds[token] = UNUSED
        elif vocabulary.is_gemma4 and kinds[token] == USER_DEFINED:
            kinds[token] = CONTROL
    for text in _ALWAYS_CONTROL:
        if text in tokens:
            kinds[tokens.index(text)] = CONTROL


def keys_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def corrupt(cause: str) -> LoadError:
    return LoadError(f"the GGUF file's tokenizer is corrupt: {cause}")
