"""Checks a card with random weights and no network: answers, graph memory and decode speed."""

import argparse
import gc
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
from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.check.card_limits import measure_card
from llm.check.speed import speed_limit
from llm.errors import LoadError
from llm.frontend.events import Event, Token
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


def with_engine(model: Model) -> Callable[[int], None]:
    core, context = model.engine.core, model.build_context(0)

    def generate(count: int) -> None:
        prompt = np.arange(PROMPT_TOKENS, dtype=np.int32)
        core.begin(context, Job(prompt=prompt, max_tokens=count), print)
        while core.step():
            pass
        events: list[Event] = [event for _, some in core.outbox for event in some]
        if sum(isinstance(event, Token) for event in events) != count:
            sys.exit(f"The request failed: {events[-1]}")
        core.outbox.clear()

    return generate


def with_transformers(model: Any) -> Callable[[int], object]:
    prompt = torch.arange(PROMPT_TOKENS, device=model.device)[None]
    return lambda n: model.generate(prompt, min_new_tokens=n, max_new_tokens=n).cpu()


def measure_8b(folder: Path, settings: EngineSettings, device: Device, flags: Any) -> None:
    bandwidth = measure_card(device)
    peer = write_model(folder, device, "llama", num_hidden_layers=flags.layers, **LLAMA_8B)
    decoder = describe(parse_config(peer.config.to_dict()))
    limit = speed_limit(decoder, 16, PROMPT_TOKENS, bandwidth).decode
    rates = {"transformers": decode_rate(with_transformers(peer), flags.tokens)}
    del peer
    settings = replace(settings, model=str(folder), max_num_batched_tokens=4096, speculation="off")
    for name, changes in {
        "hotslot, no bypass": {"max_graph_capture_tokens": 1 << 20, "graph_memory_bytes": -1},
        "hotslot, bypass past 512 tokens": {"max_graph_capture_tokens": 512},
        "hotslot, eager": {"enforce_eager": True},
    }.items():
        gc.collect()
        model = load_model(replace(settings, **changes), device, slot_count=1)
        graph_mb = model.engine.stats().graph_bytes / 1e6
        rates[f"{name} ({graph_mb:,.0f} MB of graphs)"] = decode_rate(
            with_engine(model), flags.tokens
        )
        del model
    print(f"\nLlama 8B's shape, {flags.layers} layers, one stream, on {device.name}.")
    print(f"It reads {bandwidth.bytes_read / 1e9:,.0f} GB/s; the target is {TARGET_SHARE:.0%}.")
    for name, rate in rates.items():
        print(f"{rate:8.1f} tokens/s {rate / limit:5.0%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "hpu"], default="auto")
    parser.add_argument("--layers", type=int, default=32, help="Of the 8B shape.")
    parser.add_argument("--tokens", type=int, default=128, help="To decode in each try.")
    flags = parser.parse_args()
    settings = EngineSettings(device=flags.device)
    device, verdicts = find_device(settings), []
    if flags.device == "auto" and not device.is_accelerator:
        sys.exit("No card was found. With --device cuda or --device hpu, the message says why.")
    with tempfile.TemporaryDirectory() as scratch:
        for family, changes in FAMILIES.items():
            write_model(Path(scratch, family), Device(), family, **SMALL | changes)
            verdicts.append(check(replace(settings, model=f"{scratch}/{family}")))
        if device.kind != "hpu":  # On cuda, these run the kernels of every quantized file.
            for family, width in product(("llama", "qwen3_moe"), ("int8", "int4")):
                changed = replace(settings, model=f"{scratch}/{family}", quantization=width)
                verdicts.append(check(changed))
        measure_8b(Path(scratch, "8b"), settings, device, flags)
    sys.exit(0 if all(verdicts) else "A check failed.")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        sys.exit(str(error))
