"""The prompt cache: a copy of the pool's entries on disk, one file each.

Saving holds no pages. A published entry never changes until it is evicted, so the writer copies
it as it lies, and drops the file if it was evicted meanwhile. Restoring reads files into fresh
entries and publishes them, after which the sequence finds an ordinary prefix hit.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from llm.cache.files import CacheFolder
from llm.cache.group import CachedSequence, Key, StateGroup, longest_hit, resume_points
from llm.cache.pages import Entry, PagePool
from llm.cache.recurrent import PROMPT_SNAPSHOT_INTERVAL
from llm.cache.worker import DiskWorker
from llm.step import PAGE_TOKENS

# A shorter text is quick to compute again, and its files would push out those of long ones.
SHORTEST_TOKENS = 256
# While one read or lookup has taken longer than this, prompts are computed instead.
STALL_SECONDS = 10
# Stopping waits this long for the saves that are queued.
_FLUSH_SECONDS = 5
_MOST_QUEUED_SAVES = 1024
# One thread cannot copy and check as fast as a disk reads, least of all into untouched memory.
_READERS = 4
_PREFETCH_FILES = 8  # The disk works this far ahead of the copying and checking.


@dataclass(frozen=True, kw_only=True)
class Storage:
    folder: CacheFolder
    fingerprint: bytes  # Of everything but the tokens and their scope that decides a page's bits.
    memory: memoryview  # The pool's pages, end to end.


class Restore(Enum):
    DONE = auto()  # The pool has all of the sequence that the disk can give.
    IN_FLIGHT = auto()
    NO_ROOM = auto()


class _Read(NamedTuple):
    key: Key
    entry: Entry
    succeeded: Future[bool | None]


@dataclass(frozen=True, kw_only=True)
class _Restoration:
    sequence: CachedSequence
    hit: int  # How far the pool alone could take it.
    on_disk: set[Key]
    reads: list[_Read]
    last_reads: list[Future[bool | None]]  # Of each reader.
    held: list[Entry]  # What it needs of the pool, which its own reads must not evict.

    @property
    def is_done(self) -> bool:
        return all(each.done() for each in self.last_reads)


class DiskCache:
    """Lives on the engine's thread, and leaves every file operation to its workers."""

    def __init__(self, storage: Storage, pool: PagePool, groups: list[StateGroup]) -> None:
        self.folder = storage.folder
        self.restored_tokens = 0
        self._storage = storage
        self._page_bytes = storage.memory.nbytes // pool.size
        self._pool = pool
        self._groups = groups
        # With a thread each, a long restore delays no lookup, and a save delays neither.
        self._finder = DiskWorker("prompt-cache-find")
        self._readers = [DiskWorker("prompt-cache-read") for _ in range(_READERS)]
        self._writer = DiskWorker("prompt-cache-write")
        self._wake: Callable[[], None] = lambda: None
        self._is_stopped = False
        self._lookups: dict[int, Future[set[Key] | None]] = {}  # By slot.
        self._forks: dict[int, int] = {}  # By slot.
        # One at a time, so that sequences with a common prefix read it once.
        self._restoration: _Restoration | None = None
        self._awaiting_reads: set[int] = set()  # Slots that cannot go on before it ends.
        self._abandoned: list[_Read] = []  # Their pages are in use until their reader is done.

    def start(self, wake: Callable[[], None]) -> None:
        """A worker calls `wake` when it has results. The engine must then call `collect`."""
        self._wake = wake
        for worker in (self._finder, *self._readers, self._writer):
            worker.start()
        self._writer.submit(self.folder.trim)

    def stop(self) -> None:
        """Gives the queued saves a few seconds to finish. Any thread may call it."""
        for worker in (self._finder, *self._readers):
            worker.stop(0)
        self._writer.stop(_FLUSH_SECONDS)
        self._is_stopped = True

    def restore(self, sequence: CachedSequence) -> Restore:
        """Takes the next step towards having a waiting sequence's saved prefix in the pool."""
        if sequence.length < SHORTEST_TOKENS:
            return Restore.DONE
        if self._is_stalled:
            self.interrupt()
            return Restore.DONE
        lookup = self._lookups.get(sequence.slot)
        if sequence.slot in self._awaiting_reads or (lookup and not lookup.done()):
            return Restore.IN_FLIGHT
        hit = self._hit(sequence)
        if hit == sequence.reusable_pages:
            return Restore.DONE
        if not lookup:
            digests = _digests(sequence, sequence.reusable_pages)
            self._lookups[sequence.slot] = lookup = self._finder.submit(
                partial(self._find, digests)
            )
            lookup.add_done_callback(lambda _: self._wake())
            return Restore.IN_FLIGHT
        on_disk = lookup.result() or set()
        end, _ = longest_hit(self._groups, sequence, lambda k: k in on_disk or self._pool.find(k))
        if end <= hit:
            return Restore.DONE
        if not (self._restoration or self._start_reads(sequence, hit, end, on_disk)):
            return Restore.NO_ROOM
        self._awaiting_reads.add(sequence.slot)
        return Restore.IN_FLIGHT

    def collect(self) -> None:
        """Publishes what the readers have finished, and gives up on a restore that hangs."""
        while self._abandoned and self._abandoned[0].succeeded.done():
            self._finish(self._abandoned.pop(0))
        if self._is_stalled or (self._restoration and self._restoration.is_done):
            self.interrupt()

    def interrupt(self) -> None:
        """Ends the restore in flight, and frees its pages. What it has read stays findable."""
        if not (restoration := self._restoration):
            return
        self._restoration = None
        self._awaiting_reads.clear()
        # Tail first, so that a prefix is evicted after everything that depends on it.
        for read in reversed(restoration.reads):
            if not (read.succeeded.cancel() or read.succeeded.done()):
                self._abandoned.append(read)
                read.succeeded.add_done_callback(lambda _: self._wake())
            elif not self._finish(read) and not read.succeeded.cancelled():
                restoration.on_disk.discard(read.key)  # A shorter prefix may do without it.
        for entry in reversed(restoration.held):
            self._pool.release(entry)
        gained = self._hit(restoration.sequence) - restoration.hit
        self.restored_tokens += max(0, gained) * PAGE_TOKENS

    def note_attach(self, sequence: CachedSequence, fork: int) -> None:
        self._forks[sequence.slot] = fork

    def note_commit(self, sequence: CachedSequence, start: int) -> None:
        """Saves at the end of a prompt, and at intervals, so that a crash loses little."""
        end, interval = sequence.computed, PROMPT_SNAPSHOT_INTERVAL
        if start < sequence.prompt_length <= end or start // interval < end // interval:
            self.save(sequence)

    def note_leave(self, sequence: CachedSequence) -> None:
        """Saves a sequence that ends or is preempted, and ends any restore of it."""
        self.save(sequence)
        if self._restoration and self._restoration.sequence is sequence:
            self.interrupt()
        self._awaiting_reads.discard(sequence.slot)
        if lookup := self._lookups.pop(sequence.slot, None):
            lookup.cancel()

    def save(self, sequence: CachedSequence) -> None:
        """Queues what it takes to resume at each position where a later request is likely to."""
        computed = sequence.computed
        if computed < SHORTEST_TOKENS or self._writer.backlog >= _MOST_QUEUED_SAVES:
            return
        positions = {
            *resume_points(sequence.prompt_length),
            *resume_points(computed + 1),
            self._forks[sequence.slot],
            *range(0, computed + 1, PROMPT_SNAPSHOT_INTERVAL),
        }
        ends = sorted(at // PAGE_TOKENS for at in positions if 0 < at <= computed)
        self._writer.submit(partial(self._write, _digests(sequence, ends[-1]), ends))

    @property
    def _is_stalled(self) -> bool:
        return any(each.busy_seconds > STALL_SECONDS for each in (self._finder, *self._readers))

    def _hit(self, sequence: CachedSequence) -> int:
        return longest_hit(self._groups, sequence, self._pool.find)[0]

    def _start_reads(self, sequence: CachedSequence, hit: int, end: int, on_disk: set[Key]) -> bool:
        """Takes pages for all that the pool lacks to resume after `end` pages, if it has room."""
        needed = [
            (group.key(sequence.digest(index)), group.layout.entry_pages)
            for index, group in self._entries_to_resume([end])
        ]
        found = {key: entry for key, _ in needed if (entry := self._pool.find(key))}
        taken = sum(pages for key, pages in needed if not (key in found and found[key].users))
        if taken > self._pool.available:
            return False
        held, reads = [self._pool.retain(key) for key in found], []
        missing = [(key, pages) for key, pages in needed if key not in found]
        last_reads = {}
        for index, (key, pages) in enumerate(missing):
            entry, ahead = self._pool.allocate(pages), index + _PREFETCH_FILES
            upcoming = missing[ahead][0] if ahead < len(missing) else None
            # Each takes a run of neighbours, so that they do not wait for the same huge page.
            reader = self._readers[index * _READERS // len(missing)]
            last_reads[reader] = reader.submit(partial(self._read, key, entry, upcoming))
            reads.append(_Read(key=key, entry=entry, succeeded=last_reads[reader]))
        self._restoration = _Restoration(
            sequence=sequence,
            hit=hit,
            on_disk=on_disk,
            reads=reads,
            last_reads=list(last_reads.values()),
            held=held,
        )
        for each in last_reads.values():
            each.add_done_callback(lambda _: self._wake())
        return True

    def _finish(self, read: _Read) -> bool:
        """Gives a read's entry to the pool. Returns whether it holds the file's content."""
        is_good = bool(not read.succeeded.cancelled() and read.succeeded.result())
        self._pool.release(self._pool.publish(read.entry, read.key) if is_good else read.entry)
        return is_good

    def _entries_to_resume(self, ends: list[int]) -> list[tuple[int, StateGroup]]:
        """Each entry's index and group, in the order of the text. `ends` are sorted page counts."""

        def indices(group: StateGroup) -> Iterator[int]:
            for before, end in zip([0, *ends], ends, strict=False):
                yield from range(max(before, group.first_entry(end)), end)

        entries = [(index, group) for group in self._groups for index in indices(group)]
        return sorted(entries, key=lambda entry: entry[0])

    # The workers run what follows.

    def _find(self, digests: list[bytes]) -> set[Key]:
        keys = (group.key(digest) for group in self._groups for digest in digests)
        return {key for key in keys if self.folder.has(self._name(key))}

    def _read(self, key: Key, entry: Entry, upcoming: Key | None) -> bool:
        if self._is_stopped:
            return False
        if upcoming:
            self.folder.prefetch(self._name(upcoming))
        return self.folder.read(self._name(key), self._pages(entry))

    def _write(self, digests: list[bytes], ends: list[int]) -> None:
        now, names, missing = time.time_ns(), set(), []
        for index, group in self._entries_to_resume(ends):
            key = group.key(digests[index])
            # Each page counts as a microsecond older than the one before, so tails go first.
            name, used_ns = self._name(key), now - 1000 * index
            names.add(name)
            if not self.folder.touch(name, used_ns):
                missing.append((key, name, used_ns))
        for key, name, used_ns in missing:
            if self._is_stopped:
                return
            if entry := self._pool.find(key):
                is_intact = partial(self._is_published, entry)
                if not self.folder.write(name, self._pages(entry), used_ns, names, is_intact):
                    return

    def _is_published(self, entry: Entry) -> bool:
        return self._pool.find(entry.key) is entry

    def _name(self, key: Key) -> bytes:
        """The digest starts from the API key's scope, so a name reveals neither key nor text."""
        group, digest = key
        return hashlib.sha256(self._storage.fingerprint + digest + group.encode()).digest()

    def _pages(self, entry: Entry) -> list[memoryview]:
        size = self._page_bytes
        return [self._storage.memory[page * size : (page + 1) * size] for page in entry.pages]


def _digests(sequence: CachedSequence, pages: int) -> list[bytes]:
    """A copy for a worker, since the sequence may be reused before the worker gets to it."""
    return [sequence.digest(index) for index in range(pages)]
