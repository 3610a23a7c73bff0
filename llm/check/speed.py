"""A model's speed, beside the most that the machine allows."""

import timeit
from dataclasses import replace
from typing import NamedTuple

from llm.backends.cpu.limits import Limits
from llm.backends.cpu.packing import bits_of
from llm.check.subject import Subject
from llm.models.spec import ModelSpec
from llm.step import Chunk

_DECODE_CONTEXT = 64
_DECODE_STEPS = 8
_TRIES = 5


class Speed(NamedTuple):
    """In tokens a second."""

    decode: float
    prefill: float


def measure_speed(subject: Subject) -> Speed:
    def best_seconds(chunk: Chunk, steps: int) -> float:
        def run() -> None:
            for _ in range(steps):
                subject.dispatcher.run([chunk])
            subject.backend.wait()

        return min(timeit.repeat(run, number=1, repeat=_TRIES)) / steps

    length = subject.rows.tokens.shape[1]
    prefill = length / best_seconds(Chunk(0, 0, length, 1, True), 1)
    return Speed(1 / best_seconds(Chunk(0, _DECODE_CONTEXT, 1, 1, False), _DECODE_STEPS), prefill)


def speed_limit(spec: ModelSpec, bits: int, length: int, limits: Limits) -> Speed:
    """Decoding must read each weight in use, and prefill must multiply by it."""
    weights = sum(map(spec.active_weights, spec.layers))
    read_bytes = (weights * bits + spec.vocab_size * spec.hidden * bits_of("vocabulary", bits)) / 8
    # The last layer's MLP runs only for the rows that need logits.
    *layers, last = spec.layers
    weights = sum(map(spec.active_weights, [*layers, replace(last, mlp=None, experts=None)]))
    peak = limits.int8_operations if bits < 16 else limits.bf16_operations
    attention = 2 * len(spec.layers) * spec.query_width * length / limits.bf16_operations
    return Speed(limits.bytes_read / read_bytes, 1 / (2 * weights / peak + attention))
