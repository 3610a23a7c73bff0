"""Stalls, the prefix cache and the time to start: python -m benchmarks.latency"""

import sys
import time
from functools import partial

from benchmarks.harness import (
    SMOL,
    WIDTHS,
    Figures,
    alternate,
    markdown,
    output_of,
    serving,
)
from llm.weights.checkpoint import Checkpoint

ROUNDS = 3
_IMPORTS = (
    "import sys, torch, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"
)


def under_load(width: str) -> Figures:
    with serving(SMOL, "--speculation", "auto", "--quantization", WIDTHS[width]) as server:
        found = server.bench("prefix,long,stall")
    wait = found["stall.first_token_s"]
    return {
        "gap": 100 * found["stall.worst_gap_s"] / wait,
        "wait": wait / found["long.first_token_s"],
        "warm": 100 * found["prefix.warm_first_token_s"] / found["prefix.cold_first_token_s"],
    }


def importing() -> Figures:
    folder, started = Checkpoint(SMOL).folder, time.perf_counter()
    output_of([sys.executable, "-c", _IMPORTS + "; import os; os._exit(0)", folder])
    return {"seconds": time.perf_counter() - started}


def starting() -> Figures:
    with serving(SMOL) as server:
        return {"seconds": server.ready_s}


def main() -> None:
    columns = {
        "gap": "`stall`: worst gap, % of the prompt's wait",
        "wait": "`stall`: that wait, times its wait alone",
        "warm": "`prefix`: warm first token, % of cold",
    }
    print(markdown(alternate({w: partial(under_load, w) for w in WIDTHS}, ROUNDS), columns))
    starts = {"Importing torch and a tokenizer": importing, "Start to a healthy server": starting}
    print(markdown(alternate(starts, 5), {"seconds": "Seconds"}))


if __name__ == "__main__":
    main()
