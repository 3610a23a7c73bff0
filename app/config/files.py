"""Reads config files, and remembers them so that a change can be noticed."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from llm.errors import LoadError

MAX_FILE_BYTES = 1 << 20
_POLL_SECONDS = 0.5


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

    def _changes(self) -> dict[Path, object]:
        """The new state of each file that has changed since it was read."""
        return {path: new for path, old in self._stamps.items() if (new := _stamp(path)) != old}

    async def changed(self) -> None:
        """Returns once a file has changed and then rested, so that it is not half written."""
        before, seen = None, self._changes()
        while not seen or seen != before:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, self._changes()

    def forget(self) -> None:
        """Before reading anew, since other files may be named then."""
        self._stamps.clear()

    def read(self, path: Path, errors: str = "strict") -> ConfigText:
        """Reads a file and watches it. `errors` is for bytes that are not UTF-8, as in `open`."""
        self._stamps[path] = _stamp(path)
        try:
            if path.is_dir():
                raise LoadError(f"{path} is a folder; name the file, such as its config.json")
            if not S_ISREG(path.stat().st_mode):
                raise LoadError(f"{path} is not a plain file, which a reload could read again")
            with path.open(encoding="utf-8-sig", errors=errors) as file:
                text = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise LoadError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except ValueError as error:
            raise LoadError(f"{str(path)!r} cannot be a file's name") from error
        if len(text) > MAX_FILE_BYTES:
            raise LoadError(f"{path} is over the limit of {MAX_FILE_BYTES} characters")
        return ConfigText(path, text)


def _stamp(path: Path) -> object:
    """Follows links, which is how Kubernetes swaps a mounted file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
