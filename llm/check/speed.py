"""A model's speed, beside the most that the machine allows."""

import timeit
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from llm.backends.cpu.limits import Limits
from llm.backends.cpu.packing import bits_of
from llm.check.stepper import Stepper
from llm.layers.block import declared
from llm.layers.decoder import Decoder, KeepLogitRows
from llm.ops.attention import AttentionSpec
from llm.step import Tokens
from llm.weights.specs import Matrix

_DECODE_CONTEXT = 64
_DECODE_STEPS = 8
_TRIES = 5


class Speed(NamedTuple):
    """In tokens a second."""

    decode: float
    prefill: float


def measure_speed(stepper: Stepper, text: Tokens) -> Speed:
    """The best of a few tries at the whole text as one prompt, and at decoding part of it."""

    def run(steps: int, length: int) -> None:
        for _ in range(steps):
            stepper.execute(stepper.chunk(0, length))
        stepper.runner.backend.wait()

    prompts = timeit.repeat(
        lambda: run(1, len(text)), lambda: stepper.begin(0, text), number=1, repeat=_TRIES
    )
    stepper.begin(0, text)
    run(1, _DECODE_CONTEXT)
    steps = timeit.repeat(lambda: run(_DECODE_STEPS, 1), number=1, repeat=_TRIES)
    return Speed(decode=_DECODE_STEPS / min(steps), prefill=len(text) / min(prompts))


def speed_limit(decoder: Decoder, bits: int, length: int, limits: Limits) -> Speed:
    """Decoding must read each weight in use, and a prompt must multiply by it."""
    matrices = declared(Matrix, decoder)
    read_bytes = sum(matrix.active_weights * bits_of(matrix.role, bits) / 8 for matrix in matrices)
    # What follows the last state runs only for the rows that need logits.
    stages = chain.from_iterable(decoder.executed_layers)
    on_all_rows = tuple(takewhile(lambda stage: not isinstance(stage, KeepLogitRows), stages))
    weights = sum(matrix.active_weights for matrix in declared(Matrix, on_all_rows))
    attention = sum(
        spec.multiplications_per_key * _mean_keys(spec, length)
        for spec in declared(AttentionSpec, on_all_rows)
    )
    peak = limits.int8_operations if bits < 16 else limits.bf16_operations
    seconds = 2 * weights / peak + 2 * attention / limits.bf16_operations
    return Speed(decode=limits.bytes_read / read_bytes, prefill=1 / seconds)


def _mean_keys(spec: AttentionSpec, length: int) -> float:
    positions, window = np.arange(length), spec.state.window
    first = window.first_visible(positions).clip(0) if window else 0
    return float(np.mean(positions + 1 - first))
