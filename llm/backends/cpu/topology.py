"""Reads which cores this process may use, and shares a pool's workers out among them."""

import os
from collections import Counter, defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from llm.hardware import usable_threads

# A hybrid processor's slow cores are dealt half as many tasks. Stealing evens out the rest.
FAST, SLOW = 2, 1
# Fast cores differ a little among themselves, by the clock that each can reach.
_SLOW_CAPACITY = 0.8
# From this many cores on, memory is the limit, and a core's second thread only adds waiting.
_MANY_CORES = 8


class Domain(NamedTuple):
    """Consecutive workers that share a NUMA node and a kind of core."""

    workers: int
    node: int = 0
    speed: int = FAST
    cpus: frozenset[int] = frozenset()  # The workers are pinned to these, if there are any.


class _Cpu(NamedTuple):
    """One hardware thread."""

    number: int
    core: int  # The lowest number among the threads of its core.
    node: int
    speed: int


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core if there are many, else for each usable hardware thread."""
    cores, usable = len({cpu.core for cpu in _read_cpus(root)}), usable_threads(root)
    return min(cores, usable) if cores >= _MANY_CORES else usable


def plan_domains(threads: int, root: Path = Path("/")) -> list[Domain]:
    """Pins workers only where cores differ, and the pool is meant to have all of them.

    A smaller pool, or one under a quota, shares the machine with others, such as replicas. They
    would all choose the same cores, so the system places their threads.
    """
    cpus = _read_cpus(root)
    kinds: defaultdict[tuple[int, int], list[_Cpu]] = defaultdict(list)
    for cpu in sorted(cpus, key=lambda cpu: (cpu.node, -cpu.speed)):
        kinds[cpu.node, cpu.speed].append(cpu)
    cores = {kind: len({cpu.core for cpu in members}) for kind, members in kinds.items()}
    spare = threads - sum(cores.values())
    if len(kinds) < 2 or spare < 0 or not threads <= len(cpus) <= usable_threads(root):
        return [Domain(threads)]
    # Each core gets one worker. The rest go to the cores' other threads, domain by domain.
    siblings = ([kind] * (len(members) - cores[kind]) for kind, members in kinds.items())
    extra = Counter([kind for tier in zip_longest(*siblings) for kind in tier if kind][:spare])
    return [
        Domain(
            workers=cores[node, speed] + extra[node, speed],
            node=node,
            speed=speed,
            cpus=frozenset(cpu.number for cpu in members),
        )
        for (node, speed), members in kinds.items()
    ]


def split_cores(ranks: int, threads: int, root: Path = Path("/")) -> list[frozenset[int]]:
    """Each rank's hardware threads: equal runs of whole cores, node after node.

    They are empty, for no pinning, unless the ranks are meant to have the whole machine.
    """
    cpus = _read_cpus(root)
    cores = sorted({(cpu.node, cpu.core) for cpu in cpus})
    if not ranks <= len(cores) <= threads or len(cpus) > usable_threads(root):
        return [frozenset()] * ranks
    owners = {core: index * ranks // len(cores) for index, (_, core) in enumerate(cores)}
    return [frozenset(x.number for x in cpus if owners[x.core] == rank) for rank in range(ranks)]


def _read_cpus(root: Path) -> list[_Cpu]:
    """Those in the affinity mask. Where /sys is silent, each is a fast core on node 0."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    devices = root / "sys/devices"
    folders = {number: devices / f"system/cpu/cpu{number}" for number in sorted(allowed)}
    nodes = {
        number: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for number in _read_list(folder / "cpulist")
    }
    # Intel lists its efficiency cores. Arm gives each core a capacity.
    capacities = {
        number: capacity
        for number, folder in folders.items()
        for capacity in _read_list(folder / "cpu_capacity")
    }
    least_fast = _SLOW_CAPACITY * max(capacities.values(), default=0)
    slow = {number for number, capacity in capacities.items() if capacity < least_fast}
    slow.update(_read_list(devices / "cpu_atom/cpus"))
    return [
        _Cpu(
            number=number,
            core=min(_read_list(folder / "topology/thread_siblings_list"), default=number),
            node=nodes.get(number, 0),
            speed=SLOW if number in slow else FAST,
        )
        for number, folder in folders.items()
    ]


def _read_list(file: Path) -> list[int]:
    """Reads numbers in the form `0-3,8`. A file that is missing or garbled holds none."""
    try:
        ranges = [part.split("-") for part in file.read_text().strip().split(",")]
        return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]
    except (OSError, ValueError):
        return []
