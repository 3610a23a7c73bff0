"""The speed and memory of several ranks against one rank, on the same cores."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import WIDTHS, Figures, Server, alternate, markdown, serving
from benchmarks.scaling import ask
from llm.weights.checkpoint import Checkpoint

STREAMS = 16
REQUESTS = 3
SPEEDS = {
    "decode": "Decode, tokens/s",
    "streams": f"Decode of {STREAMS} streams, tokens/s",
    "prefill": "Prefill, tokens/s",
}
MEMORY = {
    "share": "A rank's share of the files, MB",
    "loaded": "Largest rank once loaded, MB",
    "peak": "Its peak until then, MB",
    "server": "The server's process beside the ranks, MB",
}


def memory(server: Server, model: str) -> Figures:
    children = psutil.Process(server.pid).children()
    ranks = [Server("", x.pid, 0) for x in children if "llm.ranks" in " ".join(x.cmdline())]
    holders = ranks or [server]
    figures = {
        "share": (Checkpoint(model).stored_bytes() or 0) / len(holders) / 1e6,
        "loaded": max(each.memory_mb("VmRSS") for each in holders),
        "peak": max(each.peak_resident_mb() for each in holders),
    }
    return figures | ({"server": server.memory_mb("VmRSS")} if ranks else {})


def speeds(server: Server) -> Figures:
    ask(server, clients=1, words=200, out=8)  # The first steps touch new memory.
    replies = [ask(server, clients=1, words=20, out=128)[0][0] for _ in range(REQUESTS)]
    prompts = [ask(server, clients=1, words=1000, out=1)[0][0] for _ in range(REQUESTS)]
    streams, _ = ask(server, STREAMS, words=1, out=128)
    # Only the time in which all of them are decoding counts.
    start, end = max(x.arrivals[0] for x in streams), min(x.arrivals[-1] for x in streams)
    pieces = sum(start < time <= end for each in streams for time in each.arrivals)
    tokens_a_piece = sum(x.output_tokens for x in streams) / sum(len(x.arrivals) for x in streams)
    return {
        "decode": statistics.median(each.decode_tok_s for each in replies),
        "streams": pieces * tokens_a_piece / (end - start),
        "prefill": statistics.median(x.prompt_tokens / x.first_token_s for x in prompts),
    }


def measure(model: str, width: str, ranks: int) -> Figures:
    flags = ["--tensor-parallel-size", str(ranks), "--quantization", WIDTHS[width]]
    with serving(model, *flags) as server:
        return memory(server, model) | speeds(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder, as benchmarks.random_model writes it.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", choices=WIDTHS, default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    run = partial(measure, str(flags.model), flags.width)
    contenders = {"1 rank": partial(run, 1), f"{flags.ranks} ranks": partial(run, flags.ranks)}
    results = alternate(contenders, flags.rounds)
    one, several = results.values()
    shares = {name: 100 * several[name] / one[name] for name in SPEEDS}
    print(markdown({**results, "Per cent of 1 rank": shares}, SPEEDS))
    print(markdown(results, MEMORY))


if __name__ == "__main__":
    main()
