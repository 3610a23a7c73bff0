"""Streams from a server on one core, whose runner answers at once: python -m benchmarks.host"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Figures, Server, alternate, launched, markdown
from benchmarks.host.client import CHAT, CHAT_WITH_LOGPROBS, MESSAGES, RESPONSES, Api, Client
from benchmarks.random_model import write_random_model

STREAMS = 256
# The weights never run. The cache is small enough to fill, so that pages are evicted too.
_SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "vocab_size": 49152,
}
_CACHE_BYTES = 48 << 20
_WARM_UP_SECONDS = 2
# Each row's API, and how its events reach the event loop.
_ROWS = {
    "Chat": (CHAT, "throttled"),
    "Chat, a write for each event": (CHAT, "step-by-step"),
    "Responses, a write for each event": (RESPONSES, "step-by-step"),
    "Messages, a write for each event": (MESSAGES, "step-by-step"),
    "Chat with 5 logprobs, a write for each event": (CHAT_WITH_LOGPROBS, "step-by-step"),
}
_COLUMNS = {
    "speed": "Tokens/s",
    "cost": "Server's CPU, µs a token",
    "writes": "Writes a token",
    "client": "Client, % of its core",
}


def _serving(model: Path, delivery: str, core: int) -> AbstractContextManager[Server]:
    command = ["taskset", "-c", str(core), sys.executable, "-m", "benchmarks.host.server", delivery]
    command += ["serve", str(model), "--port", "0", "--speculation", "off"]
    command += ["--max-num-seqs", str(STREAMS), "--graph-queue-size", str(STREAMS)]
    return launched([*command, "--kv-cache-memory-bytes", str(_CACHE_BYTES)])


def _measure(server: Server, api: Api, seconds: float) -> Figures:
    process = psutil.Process(server.pid)

    def clocks() -> tuple[float, float, float]:
        times = process.cpu_times()
        return time.perf_counter(), times.user + times.system, time.process_time()

    with closing(Client(server.url, api, STREAMS)) as client:
        client.read_for(_WARM_UP_SECONDS)
        before, counts = clocks(), client.read_for(seconds)
        wall, server_cpu, client_cpu = (b - a for a, b in zip(before, clocks(), strict=True))
    while server.metric("num_requests_running"):
        time.sleep(0.1)
    return {
        "speed": counts.tokens / wall,
        "cost": 1e6 * server_cpu / counts.tokens,
        "writes": counts.writes / counts.tokens,
        "client": 100 * client_cpu / wall,
        "replies": counts.replies,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="For each row, in each round.")
    flags = parser.parse_args()
    server_core, client_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {client_core})
    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model"
        write_random_model(model, _SHAPE)
        servers = {
            delivery: stack.enter_context(_serving(model, delivery, server_core))
            for delivery in {delivery for _, delivery in _ROWS.values()}
        }
        rows = {
            name: partial(_measure, servers[delivery], api, flags.seconds)
            for name, (api, delivery) in _ROWS.items()
        }
        print(markdown(alternate(rows, flags.rounds), _COLUMNS))


if __name__ == "__main__":
    main()
