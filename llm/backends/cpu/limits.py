"""Measures how fast this machine can read memory and multiply, with one build of the kernels."""

import timeit
from dataclasses import dataclass

import numpy as np

from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.memory import reserve
from llm.backends.cpu.thread_pool import ThreadPool

_READ_BYTES = 1 << 30  # Beyond most caches.
_THOUSANDS_OF_MULTIPLICATIONS = 5_000_000
_TRIES = 7


@dataclass(frozen=True)
class Limits:
    """For each second. A multiplication and its addition are two operations."""

    bytes_read: float
    bf16_operations: float
    int8_operations: float


def measure_limits(library: KernelLibrary, threads: int) -> Limits:
    pool, sink = ThreadPool(library, threads), np.zeros(threads, np.uint32)
    memory = reserve(_READ_BYTES)
    pool.place_weights(memory[None])
    memory[:] = 1

    def best_rate(probe: str, amount: int) -> float:
        addresses = {"memory": memory.ctypes.data, "sink": sink.ctypes.data}
        calls = CallList([library.call(probe, threads=threads, amount=amount, **addresses)])
        return (
            threads * amount / min(timeit.repeat(lambda: pool.run(calls), number=1, repeat=_TRIES))
        )

    return Limits(
        1024 * best_rate("probe_read", _READ_BYTES // threads >> 10),
        2000 * best_rate("probe_bf16", _THOUSANDS_OF_MULTIPLICATIONS),
        2000 * best_rate("probe_int8", _THOUSANDS_OF_MULTIPLICATIONS),
    )
