"""Checks a card with random weights and no network: speed, graph memory and answers."""

import argparse
import gc
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from llm.backends.hpu.mode import choose_gaudi_mode

choose_gaudi_mode(os.environ)

# ruff: noqa: E402
import numpy as np
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from app.cli.check import check
from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import measure_limits
from llm.backends.cpu.topology import default_threads
from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.check.card_limits import measure_card
from llm.check.report import PASSAGE_TOKENS
from llm.check.roofline import Roofline
from llm.errors import LoadError
from llm.frontend.events import Failed, Token
from llm.frontend.job import Job
from llm.loading import Model, load_model
from llm.models.config import parse_config
from llm.models.registry import describe
from llm.settings import EngineSettings

SMALL = {
    **{"hidden_size": 384, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128},
    **{"initializer_range": 0.06, "max_position_embeddings": 1024},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"num_attention_heads": 8},
    "gemma3_text": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "nemotron_h": {"hybrid_override_pattern": "M*-", "mamba_num_heads": 8, "n_groups": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "head_dim": 64,
        "q_lora_rank": 128,
        "first_k_dense_replace": 2,
    },
}
LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096},
}
PROMPT_TOKENS = 60
TARGET_SHARE = 0.8
STREAMS = (128, 256)
STREAM_PROMPT_TOKENS = 256
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p, a penalty and logprobs": {
        "temperature": 1.0,
        "top_p": 0.9,
        "frequency_penalty": 0.1,
        "logprobs": 5,
    },
}


def write_model(folder: Path, device: Device, model_type: str, **shape: Any) -> Any:
    """With a token for each byte. Returns transformers' model, on the device."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device.kind):
        config = AutoConfig.for_model(model_type, **shape)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    return model


def decode_rate(generate: Callable[[int], object], tokens: int) -> float:
    """The best of three, less the time to the first token."""

    def seconds(count: int) -> float:
        started = time.perf_counter()
        generate(count)
        return time.perf_counter() - started

    return tokens / (min(seconds(tokens + 1) for _ in range(3)) - min(seconds(1) for _ in range(3)))


def run_jobs(model: Model, jobs: list[Job]) -> float:
    """Starts them all at once, and returns the seconds until the last has ended."""
    core, contexts = model.engine.core, list(map(model.build_context, range(len(jobs))))
    started = time.perf_counter()
    for context, job in zip(contexts, jobs, strict=True):
        core.begin(context, job, print)
    while core.step():
        pass
    seconds = time.perf_counter() - started
    events = [event for _, some in core.outbox for event in some]
    core.outbox.clear()
    if sum(isinstance(event, Token) for event in events) != sum(job.max_tokens for job in jobs):
        sys.exit(f"A request failed: {[x for x in events if isinstance(x, Failed)][:1]}")
    return seconds


def with_engine(model: Model) -> Callable[[int], object]:
    prompt = np.arange(PROMPT_TOKENS, dtype=np.int32)
    return lambda count: run_jobs(model, [Job(prompt=prompt, max_tokens=count)])


def with_transformers(model: Any) -> Callable[[int], object]:
    prompt = torch.arange(PROMPT_TOKENS, device=model.device)[None]
    return lambda n: model.generate(prompt, min_new_tokens=n, max_new_tokens=n).cpu()


def measure_streams(model: Model, roofline: Roofline, flags: Any) -> None:
    """Prompts are included in the time, and shortened where the cache could not hold them all."""
    random, wanted = np.random.default_rng(0), flags.prompt_tokens + flags.tokens
    runner = model.engine.core.runner
    layout = runner.traits.cache_layout
    for streams, (name, sampling) in product(flags.streams, SAMPLING.items()):
        pages = runner.capacity.pages // streams
        length = layout.longest_sequence(pages, wanted, wanted) - flags.tokens
        if length < 1:
            print(f"The cache cannot hold {streams} streams of {flags.tokens} tokens.")
            continue
        seconds = math.inf
        for _ in range(2):  # Each try has new prompts, so that none is cached.
            prompts = random.integers(
                LLAMA_8B["vocab_size"], size=(streams, length), dtype=np.int32
            )
            jobs = [Job(prompt=each, max_tokens=flags.tokens, **sampling) for each in prompts]
            seconds = min(seconds, run_jobs(model, jobs))
        decoding = roofline.decode_seconds(streams, range(length, length + flags.tokens - 1))
        least = streams * roofline.prompt_seconds(length) + decoding
        subject = f"{streams} streams, {length} tokens in and {flags.tokens} out, {name}"
        print_rate(streams * flags.tokens / seconds, least / seconds, subject)


def print_rate(rate: float, share: float, subject: str) -> None:
    print(f"{rate:10,.1f} tokens/s {share:5.0%}  {subject}", flush=True)


def measure_8b(folder: Path, settings: EngineSettings, device: Device, flags: Any) -> None:
    if device.is_accelerator:
        limits = measure_card(device)
    else:
        limits = measure_limits(load_kernels(None), default_threads())
    peer = write_model(folder, device, "llama", num_hidden_layers=flags.layers, **LLAMA_8B)
    roofline = Roofline(describe(parse_config(peer.config.to_dict())), limits, weight_bits=16)
    print(f"Llama 8B's shape, {flags.layers} layers, on {device.name}.")
    print(f"It reads {limits.bytes_read / 1e9:,.0f} GB/s, and one stream's target is", end=" ")
    print(
        f"{TARGET_SHARE:.0%} of that. For many, the share is of what reading and arithmetic allow."
    )
    rate = decode_rate(with_transformers(peer), flags.tokens)
    print_rate(rate, rate / roofline.stream_rate(), "one stream, transformers")
    del peer
    settings = replace(settings, model=str(folder), max_num_batched_tokens=4096, speculation="off")
    for name, slots, changes in (
        ("no bypass", 1, {"max_graph_capture_tokens": 1 << 20, "graph_memory_bytes": -1}),
        ("bypass past 512 tokens", 1, {"max_graph_capture_tokens": 512}),
        ("eager", 1, {"enforce_eager": True}),
        ("as served", max(flags.streams), {"max_num_batched_tokens": 2048}),
    ):
        gc.collect()
        model = load_model(replace(settings, **changes), device, slot_count=slots)
        rate = decode_rate(with_engine(model), flags.tokens)
        graphs = f"{model.engine.stats().graph_bytes / 1e6:,.0f} MB of graphs"
        print_rate(rate, rate / roofline.stream_rate(), f"one stream, {name} ({graphs})")
        if slots > 1:
            measure_streams(model, roofline, flags)
        del model


def check_families(scratch: str, settings: EngineSettings, device: Device, end: float) -> bool:
    """Triton's compiler takes most of the time, so none starts that could run past `end`."""
    subjects: list[tuple[str, Any]] = [(family, "none") for family in FAMILIES]
    if device.kind != "hpu":  # On cuda, these run the kernels of every quantized file.
        subjects += product(("llama", "qwen3_moe"), ("int8", "int4"))
    settings, passed, slowest = replace(settings, max_num_batched_tokens=PASSAGE_TOKENS), True, 0.0
    for index, (family, width) in enumerate(subjects):
        if (started := time.monotonic()) + slowest > end:
            sys.exit(f"No time was left for {len(subjects) - index} checks; raise --minutes.")
        write_model(Path(scratch, family), Device(), family, **SMALL | FAMILIES[family])
        passed &= check(replace(settings, model=f"{scratch}/{family}", quantization=width))
        slowest = max(slowest, time.monotonic() - started)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "hpu"], default="auto")
    parser.add_argument("--only", choices=["speed", "checks"])
    parser.add_argument("--layers", type=int, default=32, help="Of the 8B shape.")
    parser.add_argument("--tokens", type=int, default=128, help="To decode in each try.")
    parser.add_argument("--streams", type=int, nargs="+", default=STREAMS)
    parser.add_argument("--prompt-tokens", type=int, default=STREAM_PROMPT_TOKENS, help="Of each.")
    parser.add_argument("--minutes", type=float, default=9.5, help="By when the checks must end.")
    flags = parser.parse_args()
    end = time.monotonic() + 60 * flags.minutes
    settings = EngineSettings(device=flags.device)
    device = find_device(settings)
    if flags.device == "auto" and not device.is_accelerator:
        sys.exit("No card was found. With --device cuda or --device hpu, the message says why.")
    with tempfile.TemporaryDirectory() as scratch:
        if flags.only != "checks":
            measure_8b(Path(scratch, "8b"), settings, device, flags)
            gc.collect()
        if flags.only != "speed" and not check_families(scratch, settings, device, end):
            sys.exit("A check failed.")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        sys.exit(str(error))
