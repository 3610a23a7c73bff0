"""The speed and memory of several ranks against one rank, on the same cores."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import WIDTHS, Figures, Median, Server, alternate, markdown, serving
from benchmarks.scaling import ask
from llm.weights.checkpoint import Checkpoint

STREAMS = 16
REPLY_TOKENS, PROMPT_WORDS = 32, 500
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


def decode(server: Server) -> Figures:
    [reply], _ = ask(server, clients=1, words=20, out=REPLY_TOKENS)
    return {"decode": reply.decode_tok_s}


def decode_streams(server: Server) -> Figures:
    streams, _ = ask(server, STREAMS, words=1, out=REPLY_TOKENS)
    # Only the time in which all of them are decoding counts.
    start, end = max(x.arrivals[0] for x in streams), min(x.arrivals[-1] for x in streams)
    pieces = sum(start < time <= end for each in streams for time in each.arrivals)
    tokens_a_piece = sum(x.output_tokens for x in streams) / sum(len(x.arrivals) for x in streams)
    return {"streams": pieces * tokens_a_piece / (end - start)}


def prefill(server: Server) -> Figures:
    [reply], _ = ask(server, clients=1, words=PROMPT_WORDS, out=1)
    return {"prefill": reply.prompt_tokens / reply.first_token_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder, as benchmarks.random_model writes it.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", choices=WIDTHS, default="bf16")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    model, running, sizes = str(flags.model), {}, {}
    with ExitStack() as servers:
        for name, ranks in {"1 rank": 1, f"{flags.ranks} ranks": flags.ranks}.items():
            options = ["--tensor-parallel-size", str(ranks), "--quantization", WIDTHS[flags.width]]
            server = servers.enter_context(serving(model, *options, "--max-model-len", "1024"))
            sizes[name], running[name] = memory(server, model), server
            ask(server, clients=1, words=200, out=4)  # The first steps touch new memory.
        # A shared machine's speed changes within a minute, so each pair of timings is adjacent.
        results: dict[str, Figures] = {name: {} for name in running}
        for measure in (decode, decode_streams, prefill):
            contenders = {name: partial(measure, server) for name, server in running.items()}
            for name, figures in alternate(contenders, flags.rounds).items():
                results[name] |= figures
    one, several = results.values()
    shares = {
        name: Median(100 * np.divide(several[name].samples, one[name].samples)) for name in SPEEDS
    }
    print(markdown({**results, "Per cent of 1 rank": shares}, SPEEDS))
    print(markdown(sizes, MEMORY))


if __name__ == "__main__":
    main()
