"""The prompt cache's folder: what it accepts, what it evicts, and what it leaves alone."""

import errno
import hashlib
import os
import shutil
import stat
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from llm.cache import files
from llm.cache.files import CacheFolder
from llm.errors import LoadError

CONTENT = bytes(range(256)) * 4
FILE_BYTES = len(CONTENT) + 48


def name(number):
    return hashlib.sha256(str(number).encode()).digest()


def path_of(folder, number):
    return folder.path / f"{name(number).hex()}.hotslot"


def write(folder, number, **options):
    """Higher numbers were used later."""
    halves = [memoryview(CONTENT[:100]), memoryview(CONTENT[100:])]
    return folder.write(name(number), halves, number * 10**9, **options)


def reads(folder, number):
    buffer = bytearray(len(CONTENT))
    if is_good := folder.read(name(number), [memoryview(buffer)]):
        assert buffer == CONTENT
    return is_good


def present(folder):
    return [number for number in range(200) if folder.has(name(number))]


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "cache", 4 * FILE_BYTES)


def test_a_file_reads_back_and_is_private(folder):
    assert not reads(folder, 1)
    assert write(folder, 1)
    assert reads(folder, 1)
    assert list(folder.path.iterdir()) == [path_of(folder, 1)]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.path, path_of(folder, 1))]
    assert modes == [0o700, 0o600]
    assert (folder.read_bytes, folder.written_bytes) == (FILE_BYTES, FILE_BYTES)
    assert folder.failed_reads == 0


def test_any_changed_byte_and_any_other_length_is_a_miss_that_removes_the_file(folder, caplog):
    write(folder, 1)
    path = path_of(folder, 1)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in [*range(60), 1071]]
    for bad in [*flipped, b"", good[:20], good[:-1], good + b"\0", bytes(len(good))]:
        path.write_bytes(bad)
        assert not reads(folder, 1)
        assert not path.exists()
    assert folder.failed_reads == len(flipped) + 5
    assert len(caplog.records) == 1


def test_another_entrys_file_or_another_version_is_a_miss(folder, monkeypatch):
    write(folder, 1)
    shutil.copy(path_of(folder, 1), path_of(folder, 2))
    assert not reads(folder, 2)
    monkeypatch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
    assert not reads(folder, 1)


def test_what_is_not_ours_is_never_read_counted_or_deleted(folder, tmp_path):
    write(folder, 1)
    path_of(folder, 1).rename(tmp_path / "elsewhere")
    path_of(folder, 1).symlink_to(tmp_path / "elsewhere")
    os.mkfifo(path_of(folder, 2))
    path_of(folder, 3).mkdir()
    for other in ("notes.txt", "abc.hotslot", "old.tmp", name(4).hex()):
        (folder.path / other).write_bytes(bytes(10 * FILE_BYTES))
        os.utime(folder.path / other, (0, 0))
    foreign = set(folder.path.iterdir())
    for number in (1, 2, 3):
        folder.prefetch(name(number))
        assert not reads(folder, number)
    assert all(write(folder, number) for number in range(10, 20))
    assert set(folder.path.iterdir()) == foreign | {path_of(folder, n) for n in range(16, 20)}


def test_another_users_file_is_neither_read_nor_evicted(folder):
    write(folder, 1)
    folder._owner += 1
    folder.budget = 1
    folder.trim()
    assert not reads(folder, 1)
    assert present(folder) == [1]


def test_the_least_recently_used_file_goes(folder):
    for number in (1, 2, 3, 4):
        write(folder, number)
    assert folder.touch(name(1), 5 * 10**9)
    assert not folder.touch(name(9), 0)
    write(folder, 6)
    write(folder, 7, keep={name(3)})
    assert present(folder) == [1, 3, 6, 7]
    assert not write(folder, 8, keep={name(number) for number in present(folder)})
    assert folder.evictions == 2
    CacheFolder(folder.path, 2 * FILE_BYTES).trim()
    assert present(folder) == [6, 7]


@pytest.mark.parametrize("servers", [1, 3])
def test_servers_share_one_budget(tmp_path, servers):
    budget = 64 * FILE_BYTES
    folders = [CacheFolder(tmp_path, budget) for _ in range(servers)]
    for number in range(150):
        assert write(folders[number % servers], number)
        assert len(list(tmp_path.iterdir())) <= 64 + 2 * (servers - 1)
    assert present(folders[0])[-60:] == list(range(90, 150))


def test_a_file_whose_source_changed_is_dropped(folder):
    write(folder, 1, is_intact=lambda: False)
    assert not list(folder.path.iterdir())


def test_a_temporary_file_is_removed_once_nobody_can_be_writing_it(folder):
    fresh, stale = (path_of(folder, n).with_suffix(".hotslot.ab_3.tmp") for n in (1, 2))
    for path in (fresh, stale):
        path.write_bytes(b"half")
    os.utime(stale, (0, time.time() - 3600))
    folder.trim()
    assert list(folder.path.iterdir()) == [fresh]


def test_a_full_disk_is_one_warning_and_leaves_nothing(folder, monkeypatch, caplog):
    def open_full(descriptor, mode):
        os.close(descriptor)
        return Path("/dev/full").open(mode)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fdopen", open_full)
        assert not any(write(folder, number) for number in (1, 2))
    assert caplog.messages == [
        f"The prompt cache cannot write to {folder.path}: No space left on device"
    ]
    assert folder.failed_writes == 2
    assert not list(folder.path.iterdir())
    assert write(folder, 1)


def test_a_disk_that_is_smaller_than_the_budget_keeps_the_newest_files(tmp_path, monkeypatch):
    folder, others = CacheFolder(tmp_path, 1 << 40), [16 * FILE_BYTES]

    def usage(path):
        used = others[0] + sum(each.stat().st_size for each in path.iterdir())
        return SimpleNamespace(total=20 * FILE_BYTES, free=20 * FILE_BYTES - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert all(write(folder, number) for number in range(1, 7))
    assert [number for number in range(1, 7) if reads(folder, number)] == [4, 5, 6]
    others[0] = 20 * FILE_BYTES
    assert not write(folder, 7)
    assert folder.failed_writes == 1


def test_a_read_only_folder_is_a_warning_and_still_serves(folder, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    write(folder, 1)
    for call in ("tempfile.TemporaryFile", "tempfile.mkstemp", "os.utime"):
        monkeypatch.setattr(call, refuse)
    again = CacheFolder(folder.path, folder.budget)
    assert "Read-only file system" in caplog.text
    assert again.touch(name(1), 0)
    assert reads(again, 1)
    assert not write(again, 2)


def test_the_folder_may_be_deleted_at_any_time(folder):
    write(folder, 1)
    shutil.rmtree(folder.path)
    assert not reads(folder, 1)
    assert write(folder, 2)
    assert reads(folder, 2)


@pytest.mark.parametrize("path", ["file", "file/below", "a\0b"])
def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match="is not a folder"):
        CacheFolder(tmp_path / path, 1)
