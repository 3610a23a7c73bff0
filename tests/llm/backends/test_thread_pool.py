"""The thread pool with many more threads than this machine may have cores."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from llm.backends.cpu import memory, thread_pool
from llm.backends.cpu.abi import Structs
from llm.backends.cpu.library import Call, CallList
from llm.backends.cpu.memory import HUGE_PAGE
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.cpu.topology import SLOW, Domain
from tests.support.engine import Harness, job, random_prompt
from tests.support.kernels import KERNELS_FOLDER, SANITIZERS, compile_library
from tests.support.server import wait_until

MACHINES = {
    "2": [Domain(2)],
    "13": [Domain(13)],
    "96": [Domain(96)],
    "two nodes of 96": [Domain(96), Domain(96, node=1)],
    "uneven nodes": [Domain(1), Domain(20, node=2), Domain(3, node=3)],
    "hybrid": [Domain(8), Domain(16, speed=SLOW)],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "probe.so"
    sources = [Path(__file__).parents[2] / "support/pool_probe.c", KERNELS_FOLDER / "placement.c"]
    flags = ["-O1", "-g", "-finstrument-functions", "-fvisibility=hidden", f"-I{KERNELS_FOLDER}"]
    flags += ["-Wl,-Bsymbolic-functions", *([f"-fsanitize={SANITIZERS}"] if SANITIZERS else [])]
    compile_library(sources, flags, path)
    functions = ctypes.CDLL(str(path))
    return SimpleNamespace(functions=functions, structs=Structs(functions))


def open_pool(library, domains):
    """Returns once all workers sleep."""
    pool = ThreadPool(library, sum(domain.workers for domain in domains), domains)
    wait_until(lambda: library.functions.count_sleepers(pool._handle) == pool.size - 1)
    return pool


def record(library, pool, counts, together=False):
    """Runs a call for each count of tasks. Returns their runs, threads and thread ids."""
    kernel = ctypes.addressof(ctypes.c_char.in_dll(library.functions, "record_kernel"))
    records, calls = [np.zeros((3, count), np.int32) for count in counts], []
    for runs, threads, ids in records:
        arguments = library.structs.Record(
            tasks=len(runs),
            together=len(runs) if together else 0,
            runs=runs.ctypes.data,
            threads=threads.ctypes.data,
            thread_ids=ids.ctypes.data,
        )
        calls.append(Call(kernel, arguments))
    pool.run(CallList(calls))
    return records


@pytest.mark.parametrize("machine", MACHINES)
def test_every_task_runs_once(library, machine):
    pool, rng = open_pool(library, MACHINES[machine]), np.random.default_rng(0)
    counts = [*range(pool.size + 2), *rng.integers(0, 3000, 100), 100_000]
    for runs, threads, _ in record(library, pool, rng.permutation(counts)):
        assert (runs == 1).all()
        assert (threads < pool.size).all()


@pytest.mark.skipif(SANITIZERS == "thread", reason="it holds signals back from sleeping threads")
@pytest.mark.parametrize("machine", MACHINES)
def test_nobody_waits_for_workers_that_have_lost_their_cores(library, machine):
    pool = open_pool(library, MACHINES[machine])
    library.functions.set_frozen(pool._handle, True)
    try:
        [(runs, threads, _)] = record(library, pool, [1000])
    finally:
        library.functions.set_frozen(pool._handle, False)
    assert (runs == 1).all()
    assert not threads.any()


@pytest.mark.parametrize("tasks", [1, 2, 8, 50, 192])
def test_each_task_can_have_a_thread_and_no_more_are_woken(library, tasks):
    pool = open_pool(library, MACHINES["two nodes of 96"])
    library.functions.take_signals()
    [(_, threads, _)] = record(library, pool, [tasks], together=True)
    assert len(set(threads)) == tasks
    assert library.functions.take_signals() < tasks


@pytest.mark.parametrize("threads", [32, 96, 192])
def test_an_idle_worker_looks_at_the_shares_of_two_groups(library, threads):
    pool = open_pool(library, [Domain(threads)])
    library.functions.take_claims()
    library.functions.look_for_tasks(pool._handle, 17)
    assert library.functions.take_claims() == 16


def test_workers_help_all_groups_of_their_node_before_any_other(library):
    pool = open_pool(library, [Domain(32, node=node) for node in range(3)])
    for worker in range(96):
        order = [library.functions.nth_neighbour(pool._handle, worker, nth) for nth in range(11)]
        assert sorted([*order, worker // 8 * 8]) == list(range(0, 96, 8))
        assert {first // 32 for first in order[:3]} == {worker // 32}


def test_shares_are_even_and_slow_cores_get_half(library):
    def firsts(machine, tasks):
        pool = open_pool(library, MACHINES[machine])
        return [library.functions.first_task(pool._handle, w, tasks) for w in range(pool.size)]

    assert firsts("13", 100) == [100 * worker // 13 for worker in range(13)]
    assert np.diff([*firsts("hybrid", 320), 320]).tolist() == [20] * 8 + [10] * 16


def test_workers_are_pinned_and_the_caller_keeps_its_affinity(library):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it needs two CPUs")
    for cpus in (sorted(allowed)[:2], sorted(allowed)[1::-1]):
        domains = [Domain(3, node=node, cpus=frozenset([cpu])) for node, cpu in enumerate(cpus)]
        pool = open_pool(library, domains)
        [(_, threads, ids)] = record(library, pool, [6], together=True)
        found = dict(zip(threads, map(os.sched_getaffinity, ids), strict=True))
        assert found == {0: allowed} | {worker: {cpus[worker // 3]} for worker in range(1, 6)}


def placements(library, domains, place):
    """The ranges, in huge pages, and the nodes that a pool asks the system for."""
    pool = open_pool(library, domains)
    with mock.patch.object(library.functions, "place_memory") as place_memory:
        place(pool)
    return [
        (start.value / HUGE_PAGE, (start.value + size.value) / HUGE_PAGE, list(nodes))
        for (start, size, nodes, _), _ in place_memory.call_args_list
    ]


def test_each_huge_page_of_weights_goes_to_the_node_that_reads_its_first_byte(library):
    def stack(first_page, pages, matrices=1):
        stand_in = mock.MagicMock(nbytes=int(pages * HUGE_PAGE))
        stand_in.ctypes.data, stand_in.__len__.return_value = int(first_page * HUGE_PAGE), matrices
        return stand_in

    def place(pool):
        for each in (stack(1, 10.5), stack(11.5, 0.25), stack(11.75, 0.5), stack(12.25, 8, 4)):
            pool.place_weights(each)
        pool.interleave(stack(30, 5))

    assert placements(library, [Domain(1), Domain(2, node=3)], place) == [
        (1, 5, [0]),
        (5, 12, [3]),
        (12, 13, [3]),
        (13, 21, [0, 3]),
        (30, 35, [0, 3]),
    ]
    assert placements(library, MACHINES["hybrid"], place) == []


@pytest.mark.skipif(bool(SANITIZERS), reason="memory comes from the heap then")
def test_linux_takes_the_placements(library):
    maps = Path("/proc/self/numa_maps")
    if not maps.exists() or "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("this system has no memory policies, or may forbid them")
    pool = open_pool(library, [Domain(1), Domain(1, node=1)])
    weights, cache = memory.reserve(4 * HUGE_PAGE), memory.reserve(4 * HUGE_PAGE)
    pool.place_weights(weights[None])
    pool.interleave(cache)
    policies = dict(line.split()[:2] for line in maps.read_text().splitlines())
    assert policies[f"{weights.ctypes.data:x}"] == "prefer:0"
    assert policies[f"{cache.ctypes.data:x}"].startswith("interleave:0")


def test_a_model_on_two_nodes_places_its_memory_and_gives_the_same_answer(tiny):
    def answer(threads):
        with Harness(tiny, threads=threads) as harness:
            return harness.run(job(random_prompt(70), 3, logprobs=2))[0], harness.backend

    alone, _ = answer(1)
    with (
        mock.patch.object(thread_pool, "plan_domains", return_value=MACHINES["two nodes of 96"]),
        mock.patch.object(ThreadPool, "_place") as place,
    ):
        spread, backend = answer(192)
    assert spread.same_as(alone)
    assert spread.events == alone.events
    cache = backend._state.cache
    *weights, last = (call.args for call in place.call_args_list)
    assert {node for *_, nodes in weights for node in nodes} == {0, 1}
    assert last == (cache.ctypes.data, cache.ctypes.data + len(cache), [0, 1])
