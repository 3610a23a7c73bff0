"""Runs every check on one model, as its settings would have it served."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import measure_limits
from llm.backends.cpu.topology import default_threads
from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.backends.select import KV_BITS, WEIGHT_BITS
from llm.check.accuracy import agreement, exact_logits, passages
from llm.check.card_limits import measure_card
from llm.check.generation import token_shortfall
from llm.check.invariance import batch_drift
from llm.check.speed import Speed, measure_speed, speed_limit
from llm.check.stepper import Stepper
from llm.errors import LoadError
from llm.frontend.text.vocabulary import Vocabulary
from llm.layers.decoder import Decoder
from llm.loading import RunnerLoader
from llm.models.config import read_config
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

PASSAGE_TOKENS = 320
SLOTS = 4
# Twice or more what the smallest models show, which lose the most. A fault shows several nats.
_MOST_KL = {"none": 0.01, "int8": 0.02, "int4": 0.6}
# Off the cpu back end, rounding depends on the batch. In bf16 that reaches a few hundredths.
_MOST_DRIFT = 0.1


class Finding(NamedTuple):
    subject: str
    text: str
    passed: bool | None = None  # None if it only informs.


def check_model(settings: EngineSettings) -> Iterator[Finding]:
    checkpoint = Checkpoint(settings.model)
    config = read_config(checkpoint)
    if config.default_context < PASSAGE_TOKENS:
        raise LoadError(f"the check needs a model with a context of {PASSAGE_TOKENS} tokens")
    settings = replace(
        settings,
        max_model_len=PASSAGE_TOKENS,
        kv_cache_memory_bytes=None,
        max_num_batched_tokens=max(settings.max_num_batched_tokens, PASSAGE_TOKENS),
    )
    loader = RunnerLoader(settings, device := find_device(settings))
    tokenizer = checkpoint.tokenizer()
    if settings.draft_model:
        loader.draft_loader(settings.draft_model, tokenizer)  # Refuses what `serve` would.
    texts = passages(tokenizer, PASSAGE_TOKENS)
    runner = loader.load(SLOTS)
    yield Finding("Model", settings.model)
    yield Finding("Device", device.name)
    yield Finding("Back end", runner.backend.description)
    if unused := [name for name in ("draft_model", "prompt_cache_dir") if getattr(settings, name)]:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in unused)
        yield Finding("Left out", f"the checks and speeds below are without {flags}")

    drift = batch_drift(Stepper(runner), texts)
    most_drift = 0 if runner.backend.is_batch_invariant else _MOST_DRIFT
    text = f"logits change by {drift:.2g} of their spread (at most {most_drift})"
    yield Finding(
        "Batching", text if drift else "identical alone and in a batch", drift <= most_drift
    )

    vocabulary = Vocabulary(tokenizer.backend_tokenizer, config.vocab_size, frozenset())
    shortfall = token_shortfall(runner, vocabulary, texts)
    text = f"tokens fall {shortfall:.2g} of that spread below those allowed (at most {most_drift})"
    yield Finding(
        "Sampling", text if shortfall else "every token is allowed", shortfall <= most_drift
    )

    stepper = Stepper(runner)
    yield from _speed(measure_speed(stepper, texts[0]), settings, device, loader.decoder)

    log.info("Comparing with transformers in fp32, which takes the longest")
    found = agreement(exact_logits(checkpoint.folder, texts), map(stepper.logits, texts))
    most_kl = _MOST_KL[settings.quantization]
    text = (
        f"mean KL divergence from fp32 {found.mean_kl:.2g} (at most {most_kl}); "
        f"top-1 agreement {found.top_1:.1%}; {texts.size:,} tokens"
    )
    yield Finding("Accuracy", text, found.mean_kl <= most_kl)


def _speed(
    speed: Speed, settings: EngineSettings, device: Device, decoder: Decoder | None
) -> Iterator[Finding]:
    if device.is_accelerator:
        limits = measure_card(device)
    else:
        library = load_kernels(settings.instruction_set)
        limits = measure_limits(library, settings.threads or default_threads())
    rates = (
        f"reads {limits.bytes_read / 1e9:,.0f} GB/s; "
        f"{limits.bf16_operations / 1e9:,.0f} GFLOP/s in bf16"
    )
    if limits.int8_operations:
        rates += f"; {limits.int8_operations / 1e9:,.0f} GOP/s in int8"
    yield Finding("Machine", rates)
    shares = ["", ""]
    if decoder and settings.dtype != "float32":
        bits = WEIGHT_BITS[settings.quantization]
        limit = speed_limit(decoder, bits, PASSAGE_TOKENS, limits, KV_BITS[settings.kv_cache_dtype])
        shares = [_as_share(a / b) for a, b in zip(speed, limit, strict=True)]
    for name, rate, share in zip(("Decode", "Prefill"), speed, shares, strict=True):
        yield Finding(name, f"{rate:,.1f} tokens/s for one request{share}")


def _as_share(share: float) -> str:
    doubt = " (it was busy when measured, or the weights fit in its caches)" if share > 1 else ""
    return f", {share:.0%} of the machine's limit{doubt}"
