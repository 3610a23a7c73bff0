"""The prompt cache's folder: checksummed files within a byte budget, which servers may share.

There is no index and no lock. A file appears whole, by a rename, and its modification time says
when it was last used. Nothing is synced, since the checksum finds what a power cut has lost.
"""

import errno
import logging
import os
import re
import shutil
import stat
import struct
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from llm.errors import LoadError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAGIC = b"hotslot\0"
_HEADER = struct.Struct("<8sI32sI")  # The magic, the version, the file's name, the CRC-32.
_OUR_NAME = re.compile(r"[0-9a-f]{64}\.hotslot(?P<temporary>\.\w+\.tmp)?")
# A temporary file that has not changed for this long was left by a server that was killed.
_ORPHAN_SECONDS = 600
# The folder is measured again each time this share of the budget has been written. So each other
# server that writes to it can take it over the budget by this much.
_SCAN_SHARE = 1 / 32
# On a disk that is smaller than the budget, others keep this many bytes, or this share if less.
_SPARED_BYTES, _SPARED_SHARE = 256 << 20, 0.05
_WARNING_SECONDS = 60
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # These are no fault of a file's.


class _File(NamedTuple):
    used_ns: int
    name: str
    size: int


class CacheFolder:
    """Files are named by a SHA-256 digest. One thread may write while others read."""

    def __init__(self, path: Path, budget: int) -> None:
        self.path = path
        self.budget = budget
        self.read_bytes = self.written_bytes = 0
        self.evictions = self.failed_reads = self.failed_writes = 0
        self._counting_reads = threading.Lock()
        self._allowance = 0  # How many bytes may be written before the next scan.
        self._quiet_until = 0.0
        self._owner = os.geteuid()
        try:
            self._make_folder()
            # A network file system may record our files under another user id.
            with tempfile.TemporaryFile(dir=path) as probe:
                self._owner = os.fstat(probe.fileno()).st_uid
        except (FileExistsError, NotADirectoryError, ValueError):
            raise LoadError(f"prompt-cache-dir {path} is not a folder") from None
        except OSError as error:
            self._warn_of(error)

    def has(self, name: bytes) -> bool:
        return os.access(self._path_of(name), os.F_OK)

    def touch(self, name: bytes, used_ns: int) -> bool:
        """Records a use of the file. Returns whether it exists."""
        try:
            os.utime(self._path_of(name), ns=(used_ns, used_ns), follow_symlinks=False)
        except OSError:
            return self.has(name)
        return True

    def prefetch(self, name: bytes) -> None:
        """Has the system start reading a file. Its own readahead ends with each file."""
        # macOS has no posix_fadvise.
        with suppress(AttributeError, OSError), self._open(name) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, name: bytes, buffers: Sequence[memoryview]) -> bool:
        """Fills the buffers. If the file is missing or bad, they may hold anything."""
        path = self._path_of(name)
        try:
            fault = self._read_and_check(name, buffers)
        except FileNotFoundError:
            return False  # Another server has evicted it.
        except OSError as error:
            if error.errno in _SHORTAGES:
                return False
            fault = str(error.strerror)
        if not fault:
            with self._counting_reads:
                self.read_bytes += _file_bytes(buffers)
            return True
        with self._counting_reads:
            self.failed_reads += 1
        self._warn(f"The prompt cache ignores {path}: {fault}")
        with suppress(OSError):
            if self._is_ours(os.lstat(path)):
                Path(path).unlink()
        return False

    def write(
        self,
        name: bytes,
        buffers: Sequence[memoryview],
        used_ns: int,
        keep: Container[bytes] = (),
        is_intact: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Returns False if the disk fails, or if there is no room without evicting from `keep`.

        The file is dropped unless `is_intact` says afterwards that the buffers have not changed.
        """
        size, path, temporary = _file_bytes(buffers), self._path_of(name), None
        try:
            self._make_folder()  # Deleting the folder is a way to clear the cache.
            if size > self._allowance and not self._make_room(size, keep):
                return False
            self._allowance -= size
            prefix = f"{Path(path).name}."
            descriptor, temporary = tempfile.mkstemp(".tmp", prefix, self.path)  # Mode 0600.
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_header(name, buffers), *buffers])
            if is_intact():
                os.utime(temporary, ns=(used_ns, used_ns))
                Path(temporary).replace(path)
                self.written_bytes += size
        except OSError as error:
            self._warn_of(error)
            return False
        finally:
            if temporary:
                with suppress(OSError):
                    Path(temporary).unlink()
        return True

    def trim(self) -> None:
        """Brings the folder within the budget, which may be lower than when it was filled."""
        with suppress(OSError):  # Opening the folder has warned already.
            self._make_room(0, keep=())

    def _open(self, name: bytes) -> BufferedReader:
        # Without O_NONBLOCK, opening a pipe would wait for its writer.
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        return open(self._path_of(name), "rb", opener=lambda p, f: os.open(p, f | flags))

    def _read_and_check(self, name: bytes, buffers: Sequence[memoryview]) -> str | None:
        """Returns what is wrong with the file, if anything."""
        with self._open(name) as file:
            status = os.fstat(file.fileno())
            if not self._is_ours(status):
                return "it is not a plain file of this user's"
            if status.st_size != _file_bytes(buffers):
                return "it has the wrong size"
            header = file.read(_HEADER.size)
            for buffer in buffers:
                file.readinto(buffer)
        return None if header == _header(name, buffers) else "its header or checksum is wrong"

    def _make_room(self, size: int, keep: Container[bytes]) -> bool:
        """Evicts the least recently used files. Returns whether `size` more bytes then fit."""
        files = self._scan()
        disk = shutil.disk_usage(self.path)
        on_disk = disk.free - min(_SPARED_BYTES, int(_SPARED_SHARE * disk.total))
        free = min(on_disk, self.budget - sum(file.size for file in files))
        victims = sorted(file for file in files if bytes.fromhex(file.name[:64]) not in keep)
        if free + sum(file.size for file in victims) < size:
            if free == on_disk:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return False
        wanted = max(size, int(_SCAN_SHARE * min(self.budget, disk.total)))
        for file in victims:
            if free >= (wanted if size else 0):
                break
            with suppress(FileNotFoundError):
                (self.path / file.name).unlink()
                self.evictions += 1
            free += file.size
        self._allowance = min(free, wanted)
        return True

    def _scan(self) -> list[_File]:
        """Lists our own files, and deletes the temporary ones that nobody will finish."""
        files = []
        with os.scandir(self.path) as found:
            for each in found:
                if not (match := _OUR_NAME.fullmatch(each.name)):
                    continue
                with suppress(FileNotFoundError):
                    if not self._is_ours(status := each.stat(follow_symlinks=False)):
                        continue
                    if match["temporary"] and time.time() - status.st_mtime > _ORPHAN_SECONDS:
                        Path(each).unlink()
                    else:
                        files.append(
                            _File(used_ns=status.st_mtime_ns, name=each.name, size=status.st_size)
                        )
        return files

    def _make_folder(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path_of(self, name: bytes) -> str:
        return f"{self.path}/{name.hex()}.hotslot"

    def _is_ours(self, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and status.st_uid == self._owner

    def _warn_of(self, error: OSError) -> None:
        self.failed_writes += 1
        self._warn(f"The prompt cache cannot write to {self.path}: {error.strerror}")

    def _warn(self, message: str) -> None:
        """A bad disk fails for every file, so most warnings are left to the counters."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            log.warning("%s", message)


def _file_bytes(buffers: Sequence[memoryview]) -> int:
    return _HEADER.size + sum(buffer.nbytes for buffer in buffers)


def _header(name: bytes, buffers: Sequence[memoryview]) -> bytes:
    checksum = 0
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, name, checksum)
