"""How much of the machine this process may use."""

import contextlib
import ctypes
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

ASSUMED_THREADS = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES = 2 << 20  # Above a row of logits, which may be copied for every token.
_OBJECTS_BEFORE_COLLECTING = 10_000
# The PCI vendor, and the start of the PCI class, of each kind of card.
_PCI_IDS = {"cuda": ("0x10de", "0x03"), "hpu": ("0x1da3", "0x12")}


def usable_threads(root: Path = Path("/")) -> int:
    """Hardware threads, within the affinity mask and any cgroup quota."""
    if hasattr(os, "sched_getaffinity"):
        threads = len(os.sched_getaffinity(0))
    else:
        threads = os.cpu_count() or ASSUMED_THREADS
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():
            threads = min(threads, math.ceil(int(quota[0]) / int(quota[1])))
    return threads


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used, within any cgroup limit."""
    free = total_memory()
    if kibibytes := _figure(root / "proc/meminfo", "MemAvailable:"):
        free = kibibytes * 1024
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Page cache counts towards the limit too, but gives way.
            stat = group / "memory.stat"
            free = min(free, int(limit[0]) - (_figure(stat, "anon") or _figure(stat, "total_rss")))
    return free


def has_card(kind: str, root: Path = Path("/")) -> bool:
    """Whether the machine has one, with or without a driver that could reach it."""
    vendor, class_start = _PCI_IDS[kind]
    return any(
        _words(device / "vendor") == [vendor]
        and "".join(_words(device / "class")).startswith(class_start)
        for device in (root / "sys/bus/pci/devices").glob("*")
    )


def resident_memory() -> int:
    return _figure(Path("/proc/self/status"), "VmRSS:") * 1024


def keep_heaps_small() -> None:
    """By itself glibc learns from a large request to keep up to 64 MB in every thread's heap."""
    with contextlib.suppress(AttributeError):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _LARGEST_KEPT_BYTES)


def collect_garbage_less_often() -> None:
    """Raises the garbage collector's threshold. Call it before importing torch.

    Those imports make objects that all stay, and a large step makes thousands that die with it.
    Collecting among either finds nothing, and only takes time.
    """
    gc.set_threshold(_OBJECTS_BEFORE_COLLECTING)


def return_freed_memory() -> None:
    """To the system. Otherwise glibc keeps much of a retired model's for itself."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def format_size(nbytes: int) -> str:
    if 0 < nbytes < 2**17:
        return f"{nbytes / 2**10:.0f} KiB"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits bind it too (v1 and v2)."""
    for membership in _words(root / "proc/self/cgroup"):
        _, _, rest = membership.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _figure(file: Path, label: str) -> int:
    words = _words(file)
    return int(words[words.index(label) + 1]) if label in words else 0
