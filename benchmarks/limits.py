"""`solo`, `chat` and `long` over HTTP, as shares of what this machine can read and multiply."""

import argparse
import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness import WIDTHS, Figures, Medians, alternate, markdown, serving
from benchmarks.workloads import (
    CHAT,
    CLIENTS,
    LIMIT,
    LONG,
    MACHINE,
    PROMPT_TOKENS,
    REPLY_TOKENS,
    SOLO,
    SPEEDS,
    TURNS,
    VECTOR_LIMIT,
    flags_for,
    name_of,
    probe,
    times_as_fast,
)
from llm.backends.cpu.library import supported_instruction_sets
from llm.layers.decoder import Decoder
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint

SHARES = {
    f"{limit} {workload} share": f"{name_of(workload)}, % of the {limit}"
    for workload in SPEEDS
    for limit in (LIMIT, VECTOR_LIMIT)
}


@dataclass(frozen=True)
class Client:
    """Sends random tokens, since random weights may write no text for `hotslot bench` to time."""

    url: str
    temperature: float

    def seconds_for(self, prompt_tokens: int, reply_tokens: int) -> float:
        body = {
            "prompt": random.choices(range(100, 16000), k=prompt_tokens),
            "max_tokens": reply_tokens,
            "ignore_eos": True,
            "temperature": self.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode())
        started = time.perf_counter()
        with urllib.request.urlopen(request) as response:
            events = response.read().strip().split(b"\n\n")
        seconds = time.perf_counter() - started
        last = json.loads(events[-2].removeprefix(b"data: "))
        if (last.get("usage") or {}).get("completion_tokens") != reply_tokens:
            raise SystemExit(f"The reply was cut short: {last}")
        return seconds

    def solo(self) -> float:
        whole = self.seconds_for(PROMPT_TOKENS[SOLO], REPLY_TOKENS)
        return (REPLY_TOKENS - 1) / (whole - self.seconds_for(PROMPT_TOKENS[SOLO], 1))

    def chat(self) -> float:
        requests, started = CLIENTS * TURNS, time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            ask = partial(self.seconds_for, PROMPT_TOKENS[CHAT])
            list(clients.map(ask, [REPLY_TOKENS] * requests))
        return requests * REPLY_TOKENS / (time.perf_counter() - started)

    def long(self) -> float:
        return self.seconds_for(PROMPT_TOKENS[LONG], 1)


def temperature_for(decoder: Decoder) -> float:
    """Greedy replies to random tokens repeat themselves, and so would read too few experts."""
    return float(any(0 < matrix.active < matrix.count for matrix in decoder.weights.matrices))


def measure(client: Client, decoder: Decoder, width: str, instruction_set: str | None) -> Figures:
    figures = probe(decoder, width, instruction_set)
    figures |= {SOLO: client.solo(), CHAT: client.chat(), LONG: client.long()}
    for workload in SPEEDS:
        for name in (LIMIT, VECTOR_LIMIT):
            if limit := figures.get(f"{name} {workload}"):
                share = times_as_fast(workload, figures[workload], limit)
                figures[f"{name} {workload} share"] = 100 * share
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Ids or folders; see benchmarks.random_model.")
    parser.add_argument("--widths", "--width", nargs="+", choices=WIDTHS, default=["bf16"])
    parser.add_argument("--instruction-set", choices=supported_instruction_sets())
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    build = ["--instruction-set", flags.instruction_set] if flags.instruction_set else []
    results: dict[str, Medians] = {}
    for model in flags.models:
        decoder, contenders = describe(read_config(Checkpoint(model))), {}
        with ExitStack() as stack:
            for width in flags.widths:
                server = stack.enter_context(serving(model, *flags_for(width), *build))
                client = Client(server.url, temperature_for(decoder))
                client.seconds_for(PROMPT_TOKENS[SOLO], 2)  # Warms the server up.
                run = partial(measure, client, decoder, width, flags.instruction_set)
                contenders[f"{Path(model).name}, {width}"] = run
            results |= alternate(contenders, flags.rounds)
    limits = {f"{LIMIT} {key}": f"Limit of {heading}" for key, heading in SPEEDS.items()}
    measured = next(iter(results.values()))
    for columns in (MACHINE, SPEEDS | limits, SHARES):
        print(markdown(results, {key: text for key, text in columns.items() if key in measured}))


if __name__ == "__main__":
    main()
