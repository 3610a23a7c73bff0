"""API keys. Only their digests are kept, and no message shows one."""

import hashlib
import hmac
import re
from typing import NamedTuple

from app.config.files import ConfigText
from llm.errors import LoadError

_KEY = re.compile(r"[!-~]+")
_NAME = re.compile(r"[\w.@-]{1,64}")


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


def read_keys(given: tuple[str, ...], file: ConfigText | None) -> list[ApiKey]:
    """A key without a name is called key-1, key-2 and so on."""
    entries = [("api-key", [key]) for key in given]
    if file:
        lines = enumerate(map(str.split, file.text.split("\n")), 1)
        entries += [(file.at_line(n), words) for n, words in lines if words and words[0][0] != "#"]
        if not entries:
            raise LoadError(f"{file.path} holds no key")
    keys: dict[str, ApiKey] = {}
    for number, (origin, (*names, key)) in enumerate(entries, 1):
        if len(names) > 1 or not all(map(_NAME.fullmatch, names)):
            raise LoadError(f"{origin}: give a key, or a name of letters and digits and then a key")
        if not _KEY.fullmatch(key) or key[0] in "\"'":
            raise LoadError(f"{origin}: a key is printable ASCII, without spaces or quotes")
        if (digest := _digest(key)) in keys:
            raise LoadError(f"{origin}: this key was given before")
        keys[digest] = ApiKey(names[0] if names else f"key-{number}", digest)
    return list(keys.values())
