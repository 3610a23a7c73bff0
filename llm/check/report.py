"""Runs every check on one model, as its settings would have it served."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import Limits, measure_limits
from llm.backends.cpu.topology import default_threads
from llm.backends.device import Device
from llm.backends.find_device import find_device
from llm.backends.select import KV_BITS, WEIGHT_BITS
from llm.check.accuracy import agreement, exact_logits, passages, perplexity
from llm.check.card_limits import measure_card
from llm.check.generation import token_shortfall
from llm.check.invariance import batch_drift
from llm.check.speed import Speed, measure_speed, speed_limit
from llm.check.stepper import Stepper
from llm.errors import LoadError
from llm.frontend.text.vocabulary import Vocabulary
from llm.layers.decoder import Decoder
from llm.loading import describe_files
from llm.models.config import read_config
from llm.models.registry import describe
from llm.ranks.device import RankDevices, open_device
from llm.runner_loading import RunnerLoader, is_plain
from llm.settings import EngineSettings
from llm.step import Floats, Tokens
from llm.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

PASSAGE_TOKENS = 320
SLOTS = 4
# Twice or more what the smallest models show, which lose the most. A fault shows several nats.
_MOST_KL = {"none": 0.01, "int8": 0.02, "int4": 0.6}
# Off the cpu back end, rounding depends on the batch. In bf16 that reaches a few hundredths.
_MOST_DRIFT = 0.1
# SmolLM2-135M scores about 20. It only informs, since some chat models predict plain text badly.
_SUSPECT_PERPLEXITY = 1000
_NOT_CHECKED = ("draft_model", "prompt_cache_dir", "lora_modules")


class Finding(NamedTuple):
    subject: str
    text: str
    passed: bool | None = None  # None if it only informs.


def check_model(settings: EngineSettings) -> Iterator[Finding]:
    checkpoint = Checkpoint(settings.model, settings.revision)
    config = read_config(checkpoint)
    if config.pooling:
        raise LoadError("the check is for models that generate text, and this one does not")
    if config.default_context < PASSAGE_TOKENS:
        raise LoadError(f"the check needs a model with a context of {PASSAGE_TOKENS} tokens")
    unused = [name for name in _NOT_CHECKED if getattr(settings, name)]
    settings = replace(
        settings,
        lora_modules=None,
        max_model_len=PASSAGE_TOKENS,
        kv_cache_memory_bytes=None,
        gpu_memory_utilization=None,
        max_num_batched_tokens=max(settings.max_num_batched_tokens, PASSAGE_TOKENS),
    )
    loader = RunnerLoader(settings, device := open_device(settings), checkpoint)
    tokenizer = checkpoint.tokenizer()
    if settings.draft_model:
        loader.draft_loader(settings.draft_model, tokenizer)  # Refuses what `serve` would.
    texts = passages(tokenizer, PASSAGE_TOKENS)
    runner = loader.load(SLOTS)
    yield Finding("Model", settings.model)
    yield from (Finding(*fact) for fact in describe_files(checkpoint).items())
    yield Finding("Device", device.name)
    yield Finding("Back end", runner.traits.description)
    if unused:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in unused)
        yield Finding("Left out", f"the checks and speeds below are without {flags}")

    drift = batch_drift(Stepper(runner), texts)
    most_drift = 0 if runner.traits.is_batch_invariant else _MOST_DRIFT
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
    # The machine's limit follows from the weights' bits, which such a file chooses for each tensor.
    decoder = describe(config) if loader.decoder and is_plain(checkpoint, config) else None
    yield from _speed(measure_speed(stepper, texts[0]), settings, device, decoder)
    yield _perplexity(stepper, texts[0])
    yield from _accuracy(settings, loader, stepper, texts)


def _perplexity(stepper: Stepper, tokens: Tokens) -> Finding:
    """The reference reads the same file, so only this can show that its weights are wrong."""
    found = perplexity(stepper.logits(tokens), tokens)
    warning = "" if found < _SUSPECT_PERPLEXITY else ": the weights may be damaged or untrained"
    return Finding("Perplexity", f"{found:,.1f} on {len(tokens)} tokens of English{warning}")


def _accuracy(
    settings: EngineSettings, loader: RunnerLoader, stepper: Stepper, texts: Tokens
) -> Iterator[Finding]:
    checkpoint, most_kl = loader.checkpoint, _MOST_KL[settings.quantization]
    if is_plain(checkpoint, loader.config):
        reference, exact = "transformers in fp32", exact_logits(checkpoint.folder, texts)
    elif (settings.backend, settings.dtype) == ("torch", "float32"):
        yield Finding("Accuracy", "not compared: for this model, these settings are the reference")
        return
    else:
        reference = "the torch back end in fp32, on the same weights dequantized"
        exact = _dequantized_logits(settings, checkpoint, texts)
        most_kl = max(most_kl, _MOST_KL["int8"])  # Integer kernels round their inputs to 8 bits.
    log.info("Comparing with the reference, which takes the longest")
    yield Finding("Reference", reference)
    found = agreement(exact, map(stepper.logits, texts))
    text = (
        f"mean KL divergence from fp32 {found.mean_kl:.2g} (at most {most_kl}); "
        f"top-1 agreement {found.top_1:.1%}; {texts.size:,} tokens"
    )
    yield Finding("Accuracy", text, found.mean_kl <= most_kl)


def _dequantized_logits(
    settings: EngineSettings, checkpoint: Checkpoint, texts: Tokens
) -> Iterator[Floats]:
    exact = EngineSettings(
        model=settings.model,
        device="cpu",
        backend="torch",
        dtype="float32",
        threads=settings.threads,
        max_model_len=PASSAGE_TOKENS,
    )
    return map(Stepper(RunnerLoader(exact, find_device(exact), checkpoint).load(1)).logits, texts)


def _speed(
    speed: Speed, settings: EngineSettings, device: Device, decoder: Decoder | None
) -> Iterator[Finding]:
    if isinstance(device, RankDevices) and device.is_accelerator:
        each_card = device.processes.call(measure_card, device.handle)
        limits = Limits(
            bytes_read=sum(each.bytes_read for each in each_card),
            bf16_operations=sum(each.bf16_operations for each in each_card),
            int8_operations=0,
        )
    elif device.is_accelerator:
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
