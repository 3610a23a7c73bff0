"""Refuses a model that cannot fit, with both sizes and the settings or the file that would."""

import shlex
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from llm.backends.device import Device
from llm.backends.select import WEIGHT_BITS
from llm.errors import LoadError
from llm.hardware import format_size
from llm.memory.footprint import Estimate
from llm.memory.ledger import Ledger, Need, Room
from llm.runner.capacity import cache_too_small
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.gguf_names import stated_bits

# Advice uses only this share of the room, so that it still holds at the next start.
_ADVISED_SHARE = 0.95
_SHORTEST_ADVISED_CONTEXT = 1024
_SMALL_STEP_TOKENS = 256
# A GGUF type's scales, and the wider types that are mixed in, add up to this to its name's bits.
_EXTRA_BITS = 1.5

Changes = dict[str, Any]


def refuse_unless_it_fits(
    settings: EngineSettings, estimate: Estimate, device: Device, ledger: Ledger
) -> None:
    need, room = estimate.need(settings), ledger.room(device)
    context = settings.max_model_len
    if context and need.cache.wanted < need.cache.context and estimate.model.has_true_layout:
        held = _longest_context(settings, estimate, need.cache.wanted)
        raise cache_too_small(held, context, need.cache.context)
    if not room.holds(need):
        advice = _advice(settings, estimate, room)
        raise LoadError(f"{_shortage(settings, need, device, room)}; {advice}")
    if device.is_accelerator:
        needed, free = estimate.model.host_bytes, ledger.room(Device()).for_weights
        if needed > free:
            raise LoadError(
                f"loading onto the device {device.kind} needs {format_size(needed)} of the "
                f"machine's own memory, but only {format_size(max(0, free))} are free"
            )


def refuse_oversized_gguf(
    settings: EngineSettings, checkpoint: Checkpoint, device: Device, ledger: Ledger
) -> None:
    """Judges a file on the hub by its name and size, since its config is inside it."""
    if not (file := checkpoint.gguf_file) or not (sizes := checkpoint.unfetched_gguf_sizes()):
        return
    backend = device.kind if settings.backend == "auto" else settings.backend
    has_codes = backend in ("cpu", "cuda")
    cards = settings.tensor_parallel_size if device.is_accelerator else 1

    def loaded(name: str) -> int:
        size, bits, asked = (
            sizes[name].nbytes // cards,
            stated_bits(name),
            WEIGHT_BITS[settings.quantization],
        )
        if bits >= 16:
            return size * asked // bits
        return size if has_codes else int(size * 16 / (bits + _EXTRA_BITS))

    room = ledger.room(device)
    if loaded(file) <= room.for_weights:
        return
    fitting = [name for name in sizes if loaded(name) <= _ADVISED_SHARE * room.for_weights]
    if best := max(fitting, key=lambda name: sizes[name].nbytes, default=None):
        model = shlex.quote(f"{checkpoint.name.place}:{sizes[best].quant}")
        advice = f"the weights of {model} would fit, in {format_size(loaded(best))}"
    else:
        advice = f"no file of {checkpoint.name.place} would fit"
    raise LoadError(
        f"the device {device.kind} cannot hold the weights: {file} needs "
        f"{format_size(loaded(file))}, but {_free(room.for_weights, room)}; {advice}"
    )


def _shortage(settings: EngineSettings, need: Need, device: Device, room: Room) -> str:
    weights = "the weights" + (" of both models" if settings.draft_model else "")
    start = f"the device {device.kind} cannot hold {weights}"
    if need.weights > room.for_weights:
        return (
            f"{start}: they need {format_size(need.weights)}, but {_free(room.for_weights, room)}"
        )
    if settings.kv_cache_memory_bytes:
        cache = "kv-cache-memory-bytes"
    elif settings.max_model_len:
        cache = f"a KV cache for max-model-len {settings.max_model_len}"
    else:
        cache = "the smallest KV cache"
    return (
        f"{start} ({format_size(need.weights)}), buffers ({format_size(need.buffers)}) and "
        f"{cache} ({format_size(need.cache.least)}): they need {format_size(need.least)}, "
        f"but {_free(room.in_all, room)}"
    )


def _free(nbytes: int, room: Room) -> str:
    text = f"only {format_size(max(0, nbytes))} are free"
    if room.promised:
        text += f" beside the {format_size(room.promised)} that other models will need"
    if room.leaving:
        text += f" (a restart would also free the old model's {format_size(room.leaving)})"
    return text


def _advice(settings: EngineSettings, estimate: Estimate, room: Room) -> str:
    advised = room._replace(
        for_weights=int(_ADVISED_SHARE * room.for_weights), in_all=int(_ADVISED_SHARE * room.in_all)
    )
    options = [
        f"{_as_flags(changes)} ({format_size(estimate.need(replace(settings, **changes)).least)})"
        for changes in _fitting_changes(settings, estimate, advised)
    ]
    if options:
        return f"it would fit with {', or with '.join(options)}"
    narrowest = min(estimate.model.weights, key=estimate.model.weights.__getitem__)
    weights = estimate.need(replace(settings, quantization=narrowest)).weights
    even = f" even in {narrowest}" if narrowest != "none" else ""
    return f"no setting would make it fit: the weights take {format_size(weights)}{even}"


def _fitting_changes(settings: EngineSettings, estimate: Estimate, room: Room) -> Iterator[Changes]:
    """For each width of weights, the least that else must change. It stops when nothing must."""
    weights = estimate.model.weights
    narrower = [x for x in weights if weights[x] < weights[settings.quantization]]
    for width in [{}, *({"quantization": each} for each in narrower)]:
        steps: list[Changes] = [{}]
        if settings.max_num_batched_tokens > _SMALL_STEP_TOKENS:
            steps.append({"max_num_batched_tokens": _SMALL_STEP_TOKENS})
        for step in steps:
            cache = _cache_changes(replace(settings, **width, **step), estimate, room)
            if cache is not None:
                yield width | step | cache
                if not (step or cache):
                    return
                break


def _cache_changes(settings: EngineSettings, estimate: Estimate, room: Room) -> Changes | None:
    """What makes the cache fit in the room that the rest leaves. None if no useful one does."""
    need, asked = estimate.need(settings), settings.max_model_len or estimate.context
    left = room.in_all - need.weights - need.buffers
    longest = _longest_context(settings, estimate, left)
    if need.weights > room.for_weights or longest < min(asked, _SHORTEST_ADVISED_CONTEXT):
        return None
    changes: Changes = {}
    if (settings.kv_cache_memory_bytes or 0) > left:
        changes["kv_cache_memory_bytes"] = left
    if settings.max_model_len and longest < asked:
        changes["max_model_len"] = longest
    return changes


def _longest_context(settings: EngineSettings, estimate: Estimate, cache_bytes: int) -> int:
    def context_bytes(tokens: int) -> int:
        return estimate.need(replace(settings, max_model_len=tokens)).cache.context

    lengths = range(1, (settings.max_model_len or estimate.context) + 1)
    return bisect_right(lengths, cache_bytes, key=context_bytes)


def _as_flags(changes: Changes) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
