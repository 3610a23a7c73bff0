import os

import pytest

from llm.hardware import free_memory, usable_threads

V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/job\n2:memory:/job\n"}
V2 = {"proc/self/cgroup": "0::/pod/job\n"}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "9900000 100000"}, 8),
        *(
            (
                V1
                | {
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
                },
                threads,
            )
            for quota, threads in (("50000", 1), ("-1", 8))
        ),
    ],
)
def test_threads_respect_affinity_and_quota(files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_threads(machine(tmp_path, files)) == threads


def test_memory_respects_the_cgroup_limit(tmp_path):
    machine(tmp_path, V2 | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 50 kB\n"})
    assert free_memory(tmp_path) == 50 * 1024
    group = "sys/fs/cgroup/pod/job/memory"
    machine(tmp_path, {f"{group}.max": "9000", f"{group}.stat": "anon 1000\nfile 7000\n"})
    assert free_memory(tmp_path) == 8000
