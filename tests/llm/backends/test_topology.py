"""Threads and their domains, on made-up /sys trees."""

import os

import pytest

from llm.backends.cpu.topology import SLOW, Domain, default_threads, plan_domains, split_cores

QUOTA = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "4000000 100000"}


def servers(nodes, cores):
    """Two threads a core, numbered as Linux does: all first threads, then all second ones."""
    total = nodes * cores
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": (
            f"{cpu % total},{cpu % total + total}\n"
        )
        for cpu in range(2 * total)
    }
    for node in range(nodes):
        first, last = node * cores, (node + 1) * cores - 1
        cpus = f"{first}-{last},{first + total}-{last + total}\n"
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
    return files | {f"sys/devices/system/node/node{nodes}/cpulist": "\n"}  # It has only memory.


def cpus(*ranges):
    return frozenset(cpu for each in ranges for cpu in range(*each))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(files, allowed):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        return tmp_path

    return machine


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        (servers(2, 48), range(192), 96),
        (servers(2, 48), cpus((0, 10), (96, 106)), 10),
        (servers(2, 48) | QUOTA, range(192), 40),
        (servers(1, 4), range(8), 8),
        ({}, range(12), 12),
        ({"sys/devices/system/cpu/cpu0/topology/thread_siblings_list": "?"}, range(12), 12),
    ],
)
def test_the_default_is_physical_cores_when_there_are_many(machine, files, allowed, threads):
    assert default_threads(machine(files, allowed)) == threads


@pytest.mark.parametrize(("threads", "workers"), [(96, (48, 48)), (99, (50, 49)), (192, (96, 96))])
def test_each_node_gets_its_own_workers(machine, threads, workers):
    assert plan_domains(threads, machine(servers(2, 48), range(192))) == [
        Domain(workers[0], node=0, cpus=cpus((0, 48), (96, 144))),
        Domain(workers[1], node=1, cpus=cpus((48, 96), (144, 192))),
    ]


def test_workers_stay_within_the_affinity_mask(machine):
    assert plan_domains(12, machine(servers(2, 48), range(44, 56))) == [
        Domain(4, node=0, cpus=cpus((44, 48))),
        Domain(8, node=1, cpus=cpus((48, 56))),
    ]


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        pytest.param(servers(2, 48) | QUOTA, range(192), 96, id="a quota"),
        pytest.param(servers(2, 48), range(192), 48, id="a replica's share"),
        pytest.param(servers(2, 48), range(192), 193, id="too many threads"),
        pytest.param(servers(2, 48), range(48), 48, id="one node in the mask"),
        pytest.param({}, range(16), 16, id="no /sys"),
    ],
)
def test_when_nothing_is_pinned(machine, files, allowed, threads):
    assert plan_domains(threads, machine(files, allowed)) == [Domain(threads)]


def test_intels_efficiency_cores_are_slow(machine):
    files = {"sys/devices/cpu_atom/cpus": "16-31\n"} | {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}"
        for cpu in range(16)
    }
    root = machine(files, range(32))
    assert plan_domains(default_threads(root), root) == [
        Domain(8, cpus=cpus((0, 16))),
        Domain(16, speed=SLOW, cpus=cpus((16, 32))),
    ]


def test_cores_of_low_capacity_are_slow_and_come_last(machine):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": f"{capacity}\n"
        for cpu, capacity in enumerate([400, 400, 400, 980, 1024])
    }
    assert plan_domains(5, machine(files, range(5))) == [
        Domain(2, cpus=cpus((3, 5))),
        Domain(3, speed=SLOW, cpus=cpus((0, 3))),
    ]


def test_ranks_get_a_node_each_or_equal_runs_of_cores(machine):
    root = machine(servers(2, 8), range(32))
    assert split_cores(2, 16, root) == [cpus((0, 8), (16, 24)), cpus((8, 16), (24, 32))]
    assert split_cores(4, 16, root) == [cpus((n, n + 4), (n + 16, n + 20)) for n in (0, 4, 8, 12)]
    # Others use the machine too, or there is not a core for each.
    assert not any(split_cores(2, 8, root) + split_cores(32, 32, root))
    assert not any(split_cores(2, 96, machine(servers(2, 48) | QUOTA, range(192))))
