"""Asks one build's plans for a call's tasks, and its pool for who would run them."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import setup
from llm.backends.cpu.library import Call

_KERNELS = Path(setup.__file__).parent / setup.KERNELS


class Tasks(NamedTuple):
    sizes: tuple[int, ...]  # In multiplications, or in values for an op that has few of those.
    weight_reads: float = 0


@cache
def _probe(build: str) -> ctypes.CDLL:
    sources = [*Path(__file__).parent.glob("*.c"), _KERNELS / "placement.c"]
    flags = [*setup.COMMON_FLAGS, *setup.BUILDS[build], "-O1", "-shared", "-fPIC", f"-I{_KERNELS}"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/probe.so"
        subprocess.run(["cc", *flags, *sources, "-o", path, "-lm", "-lpthread"], check=True)
        probe = ctypes.CDLL(path)
    probe.size_matmul_tasks.restype = ctypes.c_double
    probe.longest_work.restype = ctypes.c_int64
    return probe


def tasks_of(build: str, kernel: str, call: Call) -> Tasks:
    probe, arguments = _probe(build), ctypes.byref(call.arguments)
    count = probe.count_call_tasks(ctypes.c_void_p(call.kernel), arguments)
    sizes = (ctypes.c_int64 * count)()
    if kernel.endswith("linear"):
        reads = probe.size_matmul_tasks(arguments, sizes)
        return Tasks(tuple(sizes), reads)
    if kernel == "attention":
        probe.size_attention_tasks(arguments, sizes)
        return Tasks(tuple(sizes))
    if kernel == "merge_attention":
        probe.size_merge_tasks(arguments, sizes)
        return Tasks(tuple(sizes))
    return Tasks((_row_width(kernel, call.arguments),) * count)


def _row_width(kernel: str, arguments: Any) -> int:
    """In the other kernels, a task is one row."""
    if kernel == "write_cache":
        return int(arguments.keys.input.width + arguments.values.input.width)
    return int((arguments.logits if kernel == "sample" else arguments.output).width)


@cache
def longest_work(build: str, threads: int, sizes: tuple[int, ...]) -> int:
    """The work of the thread that does the most."""
    array = (ctypes.c_int64 * len(sizes))(*sizes)
    return int(_probe(build).longest_work(threads, len(sizes), array))
