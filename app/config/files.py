"""Reads config files, and remembers them so that a change can be noticed."""

import re
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from llm.errors import LoadError

MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class ConfigText:
    path: Path
    text: str

    def at_line(self, line: int) -> str:
        return f"{self.path}:{line}"

    def at(self, *patterns: str) -> str:
        """The file and line of the last pattern, looking for each after the one before."""
        start = end = 0
        for pattern in patterns:
            if found := re.compile(pattern, re.MULTILINE).search(self.text, end):
                start, end = found.span()
        return self.at_line(self.text.count("\n", 0, start) + 1)


class ConfigFiles:
    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}

    def changes(self) -> dict[Path, object]:
        """The new state of each file that has changed since it was read."""
        return {path: new for path, old in self._stamps.items() if (new := _stamp(path)) != old}

    def read(self, path: Path) -> ConfigText:
        self._stamps[path] = _stamp(path)
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise LoadError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        if len(text) > MAX_FILE_BYTES:
            raise LoadError(f"{path} is over the limit of {MAX_FILE_BYTES} characters")
        return ConfigText(path, text)


def _stamp(path: Path) -> object:
    """Follows links, which is how Kubernetes swaps a mounted file. A pipe never changes."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if S_ISREG(status.st_mode) else None
