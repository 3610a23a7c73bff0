"""API keys. Only their digests are kept, and no message shows one."""

import hashlib
import hmac
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from app.config.files import ConfigFiles, ConfigText
from app.config.settings import Settings
from llm.errors import LoadError

_KEY = re.compile(r"[!-~]+")
_LONG_KEY = re.compile(r"[^#].{15}")
# Shorter than any key, so that a key in its place is refused and never logged.
_NAME = re.compile(r"[\w.@-]{1,15}")


class ApiKey(NamedTuple):
    name: str
    digest: str


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def find_key(keys: list[ApiKey], offered: str) -> ApiKey | None:
    """Takes the same time whichever key matches, and however nearly."""
    digest = _digest(offered)
    matches = [key for key in keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None


def read_keys(settings: Settings, files: ConfigFiles) -> list[ApiKey]:
    """The keys of `api_key` are called key-1, key-2 and so on."""
    entries = [("api-key", f"key-{n}", key) for n, key in enumerate(settings.api_key, 1)]
    if settings.api_key_file:
        entries += _entries_in(file := files.read(Path(settings.api_key_file)))
        if not entries:
            raise LoadError(f"{file.path} holds no key")
    keys: dict[str, ApiKey] = {}
    for origin, name, key in entries:
        if not _KEY.fullmatch(key) or key[0] in "\"'":
            raise LoadError(f"{origin}: a key is printable ASCII, without spaces or quotes")
        if (digest := _digest(key)) in keys:
            raise LoadError(f"{origin}: this key was given before")
        keys[digest] = ApiKey(name, digest)
    return list(keys.values())


def _entries_in(file: ConfigText) -> Iterator[tuple[str, str, str]]:
    """A name alone must not become a key, nor a key with a remark after it a name."""
    for line, words in enumerate(map(str.split, file.text.split("\n")), 1):
        if not words or words[0].startswith("#"):
            continue
        if len(words) != 2 or not _NAME.fullmatch(words[0]) or not _LONG_KEY.match(words[1]):
            raise LoadError(
                f"{file.at_line(line)}: give a name of up to 15 characters, a space, and a key of "
                "16 or more"
            )
        yield file.at_line(line), words[0], words[1]
