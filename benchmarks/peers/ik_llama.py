"""`solo`, `chat` and `long` on ik_llama.cpp, through its own benchmark programs."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Figures
from benchmarks.workloads import (
    CHAT,
    CLIENTS,
    LONG,
    PROMPT_TOKENS,
    REPLY_TOKENS,
    SOLO,
    times_as_fast,
)

PROGRAMS = ("llama-bench", "llama-batched-bench")
# A cache type under this share of the other's speed is not tried again on that workload.
_STILL_CLOSE = 0.8
# A reply's first token comes from its prompt.
_STEPS = REPLY_TOKENS - 1


class IkLlama:
    """Gives each workload the better of an f16 and a Q8_0 cache."""

    def __init__(self, binaries: Path, weights: Path) -> None:
        self._binaries, self._weights = binaries.resolve(), weights
        self._workloads = {SOLO: self._solo, CHAT: self._chat, LONG: self._long}
        self._caches = {workload: ["f16", "q8_0"] for workload in self._workloads}

    def measure(self) -> Figures:
        """The figures of each cache type come too, named `WORKLOAD CACHE`."""
        figures = {}
        for workload, run in self._workloads.items():
            found = {cache: run(cache) for cache in self._caches[workload]}
            figures[workload] = best = (min if workload == LONG else max)(found.values())
            figures |= {f"{workload} {cache}": figure for cache, figure in found.items()}
            self._caches[workload] = [
                cache
                for cache, figure in found.items()
                if times_as_fast(workload, figure, best) >= _STILL_CLOSE
            ]
        return figures

    def _solo(self, cache: str) -> float:
        return self._rate(cache, "-p", 0, "-gp", f"{PROMPT_TOKENS[SOLO]},{_STEPS}", "-r", 3)

    def _long(self, cache: str) -> float:
        return PROMPT_TOKENS[LONG] / self._rate(cache, "-p", PROMPT_TOKENS[LONG], "-r", 1)

    def _chat(self, cache: str) -> float:
        """One turn of all the clients, with its prompts. A second would be the same work."""
        sizes = ["-c", 8192, "-npp", PROMPT_TOKENS[CHAT], "-ntg", _STEPS, "-npl", CLIENTS]
        table = self._run("llama-batched-bench", cache, "-rtr", "-fa", "on", *sizes)
        # The last two columns are the total time and the total rate.
        seconds = _find(r"([\d.]+) \| +[\d.]+ \|$", table)
        return CLIENTS * REPLY_TOKENS / float(seconds)

    def _rate(self, cache: str, *test: object) -> float:
        report = self._run("llama-bench", cache, "-rtr", 1, "-fa", 1, "-n", 0, "-o", "json", *test)
        return statistics.median(map(float, _find(r'"samples_ts": \[(.+)\]', report).split(",")))

    def _run(self, program: str, cache: str, *flags: object) -> str:
        """The programs mix their results with their logs, and leave a file where they run."""
        threads = len(os.sched_getaffinity(0))
        common = ["-m", self._weights, "-t", threads, "-ctk", cache, "-ctv", cache]
        command = list(map(str, [self._binaries / program, *common, *flags]))
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr[-4000:]}")
        return f"{result.stdout}\n{result.stderr}"


def _find(pattern: str, output: str) -> str:
    if not (found := re.search(pattern, output, re.MULTILINE)):
        sys.exit(f"ik_llama.cpp gave no result:\n{output[-4000:]}")
    return found[1]
