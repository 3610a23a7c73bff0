"""API keys. Only their digests are kept, and no message shows one."""

import hashlib
import hmac
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from app.config.files import ConfigFiles, ConfigText
from app.config.rights import Rights, is_option, read_rights
from app.config.settings import Settings
from llm.errors import LoadError

_KEY = re.compile(r"[!-~]+")
_MIN_KEY_LENGTH = 16  # In the key file.
# A name is shorter than any key, so that a key in its place is refused and never logged.
_NAME = re.compile(r"[\w.@-]{1,15}")


class ApiKey(NamedTuple):
    name: str
    digest: str
    rights: Rights


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def find_key(keys: list[ApiKey], offered: str) -> ApiKey | None:
    """Takes the same time whichever key matches, and however nearly."""
    digest = _digest(offered)
    matches = [key for key in keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None


class BadKeyError(LoadError):
    """Reports the first bad entry. `good_keys` are those of all the other entries."""

    def __init__(self, message: str, good_keys: list[ApiKey]) -> None:
        super().__init__(message)
        self.good_keys = good_keys


def read_keys(settings: Settings, files: ConfigFiles) -> list[ApiKey]:
    """Reads the keys of `api_key`, named key-1, key-2 and so on, and then the key file's."""
    entries = [("api-key", f"key-{n}", key, Rights()) for n, key in enumerate(settings.api_key, 1)]
    errors = []
    if settings.api_key_file:
        # A byte that is not UTF-8 spoils only its own line, and none if it is in a remark.
        file = files.read(Path(settings.api_key_file), errors="replace")
        for origin, words in _lines_of(file):
            try:
                entries.append((origin, *_name_and_key(words), read_rights(words[2:])))
            except LoadError as error:
                errors.append(f"{origin}: {error}")
        if not entries and not errors:
            raise LoadError(f"{file.path} holds no key")
    keys: dict[str, ApiKey] = {}
    for origin, name, key, rights in entries:
        if not _KEY.fullmatch(key) or key[0] in "\"'":
            errors.append(f"{origin}: a key is printable ASCII, without spaces or quotes")
        elif (digest := _digest(key)) in keys:
            errors.append(f"{origin}: this key was given before")
        else:
            keys[digest] = ApiKey(name, digest, rights)
    if errors:
        raise BadKeyError(errors[0], list(keys.values()))
    return list(keys.values())


def _lines_of(file: ConfigText) -> Iterator[tuple[str, list[str]]]:
    """Yields each line's place and words. A word that starts with # begins a remark."""
    for number, line in enumerate(file.text.split("\n"), 1):
        if words := list(takewhile(lambda word: not word.startswith("#"), line.split())):
            yield file.at_line(number), words


def _name_and_key(words: list[str]) -> tuple[str, str]:
    """The lengths tell names from keys, so that neither is ever taken for the other."""
    if any("\ufffd" in word for word in words):
        raise LoadError("this is not UTF-8 text; save the file as UTF-8")
    name, key = [*words, ""][:2]
    if not _NAME.fullmatch(name) or len(key) < _MIN_KEY_LENGTH or is_option(key):
        raise LoadError(
            "give a name of up to 15 characters (letters, digits and _ . @ -), a space, and a key "
            "of 16 or more; any limits come after the key"
        )
    return name, key
