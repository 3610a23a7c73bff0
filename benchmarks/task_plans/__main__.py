"""Calculates how busy the kernels' task plans keep many threads. Nothing is timed.

A figure is an op's work, over the threads times the work of the thread that does the most. Work is
counted in multiplications, so memory, caches and the cost of a call are left out.
"""

import argparse
from collections.abc import Iterable

from benchmarks.task_plans.steps import (
    BUILDS,
    LEAST_SHARE,
    MODELS,
    STEPS,
    THREADS,
    Load,
    step_loads,
    those_that_matter,
)
from llm.backends.cpu.library import supported_instruction_sets

WHOLE_STEP = "whole step"


def _cases(model: str, step: str, threads: int, builds: list[str]) -> list[dict[str, Load]]:
    cases = []
    for build in builds:
        for bits in (16, 8, 4):
            loads = step_loads(build, bits, model, STEPS[step], threads)
            whole = Load(
                work=sum(load.work for load in loads.values()),
                capacity=sum(load.capacity for load in loads.values()),
                weight_reads=max(load.weight_reads for load in loads.values()),
            )
            cases.append(those_that_matter(loads) | {WHOLE_STEP: whole})
    return cases


def _lowest(op: str, cases: list[dict[str, Load]]) -> str:
    shares = [100 * case[op].work // case[op].capacity for case in cases if op in case]
    return str(min(shares, default="-"))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    supported = supported_instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [build for build in BUILDS if build in supported] or supported[:1]
    parser.add_argument("--builds", nargs="+", choices=supported, default=usual)
    parser.add_argument("--threads", nargs="+", type=int, default=THREADS)
    flags = parser.parse_args()
    rows = {
        f"{model}, {step}": [_cases(model, step, count, flags.builds) for count in flags.threads]
        for model in MODELS
        for step in STEPS
    }
    found = [op for row in rows.values() for cases in row for case in cases for op in case]
    ops = sorted(dict.fromkeys(found), key=WHOLE_STEP.__eq__)
    print(
        f"Per cent of {' / '.join(map(str, flags.threads))} threads kept busy, rounded down: the",
        f"lowest among {', '.join(flags.builds)} and 16, 8 and 4 bits. An op is shown where it has",
        f"at least {LEAST_SHARE:.0%} of the step's time.\n",
    )
    print(_line(["", *ops, "reads of the weights"]))
    print(_line(["---", *["---:"] * (len(ops) + 1)]))
    for name, row in rows.items():
        cells = [" / ".join(_lowest(op, cases) for cases in row) for op in ops]
        reads = max(case[WHOLE_STEP].weight_reads for cases in row for case in cases)
        print(_line([name, *cells, f"{reads:g}"]))


if __name__ == "__main__":
    main()
