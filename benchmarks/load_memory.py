"""The time and memory that models take to load, beside the size of their files."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.harness import WIDTHS, Figures, alternate, markdown, serving
from llm.weights.checkpoint import Checkpoint

COLUMNS = {
    "files": "Files, MB",
    "peak": "Peak, MB",
    "after": "Once loaded, MB",
    "ready": "Ready, s",
}


def measure(model: str, width: str) -> Figures:
    checkpoint = Checkpoint(model)
    checkpoint.fetch_weights()
    # Reading the files puts them in the system's cache.
    files = sum(len(path.read_bytes()) for path in checkpoint.files()) / 1e6
    with serving(model, "--quantization", WIDTHS[width]) as server:
        peak, after = server.peak_resident_mb(), server.memory_mb("VmRSS")
        return {"files": files, "peak": peak, "after": after, "ready": server.ready_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, help="Default: as stored.")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    contenders = {
        Path(model).name + (f", {width}" if flags.widths else ""): partial(measure, model, width)
        for model, width in product(flags.models, flags.widths or ["bf16"])
    }
    print(markdown(alternate(contenders, flags.rounds), COLUMNS))


if __name__ == "__main__":
    main()
