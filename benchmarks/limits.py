"""One stream and one prompt over HTTP, as shares of what this machine can read and multiply."""

import argparse
import json
import random
import time
import urllib.request
from functools import partial

from benchmarks.harness import WIDTHS, Figures, Server, alternate, markdown, serving
from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import measure_limits
from llm.backends.cpu.topology import default_threads
from llm.backends.select import WEIGHT_BITS
from llm.check.speed import speed_limit
from llm.layers.decoder import Decoder
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint

SHORT_PROMPT_TOKENS, REPLY_TOKENS, LONG_PROMPT_TOKENS = 60, 128, 4000
COLUMNS = {
    "read": "Reads, GB/s",
    "decode": "One stream, tokens/s",
    "decode share": "Of the bandwidth, %",
    "peak": "Peak, GFLOP/s",
    "prefill": "Prompt, tokens/s",
    "prefill share": "Of the peak, %",
}


def seconds_for(server: Server, prompt_tokens: int, reply_tokens: int) -> float:
    """The prompt is random, so that no prefix is cached and all experts are used."""
    prompt = random.choices(range(100, 40000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True, "temperature": 1}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode())
    started = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        usage = json.load(response)["usage"]
    if usage["completion_tokens"] != reply_tokens:
        raise SystemExit(f"The reply was cut short: {usage}")
    return time.perf_counter() - started


def measure(server: Server, decoder: Decoder, bits: int) -> Figures:
    limits = measure_limits(load_kernels(None), default_threads())
    most = speed_limit(decoder, bits, LONG_PROMPT_TOKENS, limits)
    whole = seconds_for(server, SHORT_PROMPT_TOKENS, 1 + REPLY_TOKENS)
    decode = REPLY_TOKENS / (whole - seconds_for(server, SHORT_PROMPT_TOKENS, 1))
    prefill = LONG_PROMPT_TOKENS / seconds_for(server, LONG_PROMPT_TOKENS, 1)
    return {
        "read": limits.bytes_read / 1e9,
        "decode": decode,
        "decode share": 100 * decode / most.decode,
        "peak": (limits.int8_operations if bits < 16 else limits.bf16_operations) / 1e9,
        "prefill": prefill,
        "prefill share": 100 * prefill / most.prefill,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Ids or folders; see benchmarks.random_model.")
    parser.add_argument("--width", choices=WIDTHS, default="bf16")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    quantization, results = WIDTHS[flags.width], {}
    for model in flags.models:
        decoder = describe(read_config(Checkpoint(model)))
        with serving(model, "--quantization", quantization) as server:
            run = partial(measure, server, decoder, WEIGHT_BITS[quantization])
            results |= alternate({model: run}, flags.rounds)
    print(markdown(results, COLUMNS))


if __name__ == "__main__":
    main()
