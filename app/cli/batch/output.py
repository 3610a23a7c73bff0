"""The output file. It is also the only record of which lines are done."""

import fcntl
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Annotated

import msgspec

from app.cli.batch.backlog import Backlog
from app.cli.batch.lines import ID_PREFIX, CustomId
from llm.errors import LoadError

log = logging.getLogger(__name__)

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()


class Response(msgspec.Struct, kw_only=True):
    status_code: int
    request_id: str
    body: msgspec.Raw


class LineError(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct, kw_only=True):
    id: Annotated[str, msgspec.Meta(pattern=f"^{ID_PREFIX}")]
    custom_id: CustomId | None
    response: Response | None = None
    error: LineError | None = None

    @property
    def has_failed(self) -> bool:
        return not self.response or self.response.status_code != 200


class Output:
    def __init__(self, path: Path) -> None:
        self.succeeded = self.failed = 0
        self._path = path
        self._open_files = ExitStack()
        with self._naming_the_file():
            if path.exists() and not path.is_file():
                raise LoadError(f"{path} is not a plain file, which a later run could resume")
            self._file = self._open_locked(path)

    def resume(self, backlog: Backlog, retries_failed: bool) -> None:
        """Takes the lines that have a result out of the backlog.

        Nothing is changed before the whole file is known to be this batch's.
        """
        is_kept, whole_bytes, ends_a_line = bytearray(), 0, True
        with self._naming_the_file(), self._path.open("rb") as reader:
            for number, text in enumerate(reader, 1):
                result = _decode(text)
                if result is None and _is_half_written(text):
                    break
                if result is None and text.strip():
                    message = "is no result of hotslot batch; name another output file"
                    raise LoadError(f"{self._path}:{number} {message}")
                is_kept.append(not result or self._keeps(result, number, backlog, retries_failed))
                whole_bytes, ends_a_line = whole_bytes + len(text), text.endswith(b"\n")
            self._file.truncate(whole_bytes)
            if not ends_a_line:
                self._file.write(b"\n")
            if dropped := is_kept.count(False):
                log.info("Dropping %d failed results from %s", dropped, self._path)
                self._rewrite(is_kept)

    def append(self, result: Result) -> None:
        rest = msgspec.json.encode(result) + b"\n"
        with self._naming_the_file():
            end = self._file.seek(0, os.SEEK_END)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self._file.truncate(end)  # No later result may follow half a line.
                raise
        self._count(result)

    def close(self) -> None:
        with self._naming_the_file(), self._open_files:
            os.fsync(self._file.fileno())

    def _keeps(self, result: Result, number: int, backlog: Backlog, retries_failed: bool) -> bool:
        if result.has_failed and retries_failed:
            return False
        if backlog.remove(result.id, result.custom_id):
            self._count(result)
            return True
        if result.has_failed:  # Its line has been mended or removed.
            return False
        raise LoadError(
            f"{self._path}:{number} answers {result.custom_id!r:.200}, which the input has changed "
            "or no longer has; delete that result, or name another output file"
        )

    def _count(self, result: Result) -> None:
        if result.has_failed:
            self.failed += 1
        else:
            self.succeeded += 1

    def _rewrite(self, is_kept: bytearray) -> None:
        """Swaps in a copy, so that a kill loses nothing. Both files stay locked until the end."""
        path = self._path.resolve()
        copy = path.with_name(f".{path.name}.hotslot")
        copy.unlink(missing_ok=True)
        file = self._open_locked(copy)
        try:
            shutil.copymode(path, copy)
            with path.open("rb") as reader, copy.open("ab") as writer:
                writer.writelines(itertools.compress(reader, is_kept))
            os.fsync(file.fileno())
            copy.replace(path)
        finally:
            copy.unlink(missing_ok=True)
        self._file = file

    def _open_locked(self, path: Path) -> FileIO:
        file = self._open_files.enter_context(path.open("ab", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise LoadError(f"another hotslot batch is writing {self._path}") from None
        return file

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(f"cannot write {self._path}: {error.strerror}") from error


def _decode(text: bytes) -> Result | None:
    try:
        return msgspec.json.decode(text, type=Result)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _is_half_written(text: bytes) -> bool:
    return not text.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)])
