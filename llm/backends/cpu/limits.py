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
    return Limits(measure_reads(library, threads, _READ_BYTES), *measure_peaks(library, threads))


def measure_reads(library: KernelLibrary, threads: int, size: int) -> float:
    pool, memory = ThreadPool(library, threads), reserve(size)
    pool.place_weights(memory[None])
    memory[:] = 1
    return 1024 * _best_rate(library, pool, "probe_read", size // threads >> 10, memory.ctypes.data)


def measure_peaks(library: KernelLibrary, threads: int) -> tuple[float, float]:
    """Operations a second in bf16, and in int8."""
    pool = ThreadPool(library, threads)
    return (
        2000 * _best_rate(library, pool, "probe_bf16", _THOUSANDS_OF_MULTIPLICATIONS),
        2000 * _best_rate(library, pool, "probe_int8", _THOUSANDS_OF_MULTIPLICATIONS),
    )


def _best_rate(
    library: KernelLibrary, pool: ThreadPool, probe: str, amount: int, memory: int = 0
) -> float:
    sink = np.zeros(pool.size, np.uint32)
    addresses = {"memory": memory, "sink": sink.ctypes.data}
    calls = CallList([library.call(probe, threads=pool.size, amount=amount, **addresses)])
    return pool.size * amount / min(timeit.repeat(lambda: pool.run(calls), number=1, repeat=_TRIES))
