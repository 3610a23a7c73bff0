"""The sizes of `solo`, `chat` and `long`, and the best that this machine allows on each."""

from dataclasses import replace

from benchmarks.harness import WIDTHS, Figures, Median, Medians
from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import Limits, measure_limits, measure_peaks
from llm.backends.cpu.topology import default_threads
from llm.backends.select import KV_BITS, WEIGHT_BITS
from llm.check.roofline import Roofline
from llm.layers.decoder import Decoder

SOLO, CHAT, LONG = "solo.decode_tok_s", "chat.output_tok_s", "long.first_token_s"
SPEEDS = {SOLO: "`solo`, tokens/s", CHAT: "`chat`, tokens/s", LONG: "`long`, s"}
PROMPT_TOKENS = {SOLO: 60, CHAT: 230, LONG: 4000}
REPLY_TOKENS, CLIENTS, TURNS = 128, 16, 2
LIMIT, VECTOR_LIMIT = "limit", "limit without AMX"
MACHINE = {
    "read": "Reads, GB/s",
    f"{LIMIT} bf16": "bf16, GFLOP/s",
    f"{LIMIT} int8": "int8, GOP/s",
    f"{VECTOR_LIMIT} bf16": "bf16 without AMX",
    f"{VECTOR_LIMIT} int8": "int8 without AMX",
}


def name_of(workload: str) -> str:
    return f"`{workload.split('.')[0]}`"


def times_as_fast(workload: str, figure: float, other: float) -> float:
    return other / figure if workload == LONG else figure / other


def lead(workload: str, ours: Medians, others: list[Medians]) -> Median:
    """How many times as fast as the best of the others, round by round."""
    rounds = zip(*(each[workload].samples for each in (ours, *others)), strict=True)
    return Median(min(times_as_fast(workload, own, x) for x in rest) for own, *rest in rounds)


def cache_for(width: str) -> str:
    return "auto" if width == "bf16" else "int8"


def flags_for(width: str) -> list[str]:
    return ["--quantization", WIDTHS[width], "--kv-cache-dtype", cache_for(width)]


def best_possible(roofline: Roofline) -> Figures:
    prompt = PROMPT_TOKENS[CHAT]
    replies = roofline.decode_seconds(CLIENTS, range(prompt, prompt + REPLY_TOKENS))
    return {
        SOLO: roofline.stream_rate(),
        CHAT: CLIENTS * REPLY_TOKENS / (CLIENTS * roofline.prompt_seconds(prompt) + replies),
        LONG: roofline.prompt_seconds(PROMPT_TOKENS[LONG]),
    }


def probe(decoder: Decoder, width: str, instruction_set: str | None = None) -> Figures:
    """The figures of `MACHINE`, and each workload's limit, named `LIMIT WORKLOAD`."""
    machines = _machines(instruction_set)
    figures = {"read": machines[LIMIT].bytes_read / 1e9}
    for name, limits in machines.items():
        roofline = Roofline(decoder, limits, WEIGHT_BITS[WIDTHS[width]], KV_BITS[cache_for(width)])
        peaks = {"bf16": limits.bf16_operations / 1e9, "int8": limits.int8_operations / 1e9}
        figures |= {f"{name} {key}": x for key, x in (peaks | best_possible(roofline)).items()}
    return figures


def _machines(instruction_set: str | None) -> dict[str, Limits]:
    library, threads = load_kernels(instruction_set), default_threads()
    machines = {LIMIT: measure_limits(library, threads)}
    if library.name == "amx":
        bf16, int8 = measure_peaks(load_kernels("avx512_bf16"), threads)
        machines[VECTOR_LIMIT] = replace(
            machines[LIMIT], bf16_operations=bf16, int8_operations=int8
        )
    return machines
