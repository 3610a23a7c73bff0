"""Loads the tokenizer of a folder in transformers' layout."""

from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from llm.errors import LoadError, first_line

# What these formats' own libraries do, and transformers does only if tokenizer_config.json says so.
_DEFAULTS_BY_FILE: dict[str, dict[str, Any]] = {
    "tokenizer.json": {},
    "tekken.json": {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"},
    "tokenizer.model": {"add_bos_token": True},
}
_IN_USE: WeakValueDictionary[object, Any] = WeakValueDictionary()


def load_tokenizer(folder: Path) -> Any:
    """Loads transformers' tokenizer. Nothing changes it afterwards, so threads may share it.

    A reload takes over the old model's if no file has changed, since parsing one holds the GIL for
    some tenths of a second, which would stall every stream.
    """
    files = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    stamps = tuple((x.resolve(), x.stat().st_ctime_ns) for x in files if x.is_file())
    if (tokenizer := _IN_USE.get(stamps)) is None:
        tokenizer = _IN_USE[stamps] = _read_tokenizer(folder)
    return tokenizer


def _read_tokenizer(folder: Path) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False, **_missing_settings(folder)
        )
        backend: Tokenizer = tokenizer.backend_tokenizer
    except Exception as error:
        raise LoadError(f"cannot load the tokenizer: {first_line(error)}") from error
    # Without its files, transformers builds a tokenizer of the special tokens alone.
    if backend.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        raise LoadError("the tokenizer has no vocabulary: tokenizer.json is missing")
    # Otherwise the first request does this, while other threads may be encoding.
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _missing_settings(folder: Path) -> dict[str, Any]:
    """Returns the defaults of the vocabulary's format that tokenizer_config.json leaves open."""
    found = (each for name, each in _DEFAULTS_BY_FILE.items() if (folder / name).is_file())
    given = get_tokenizer_config(folder)
    return {key: value for key, value in next(found, {}).items() if given.get(key) is None}
