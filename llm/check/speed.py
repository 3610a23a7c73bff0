"""A model's speed, beside the most that the machine allows."""

import timeit
from typing import NamedTuple

from llm.backends.cpu.limits import Limits
from llm.check.roofline import Roofline
from llm.check.stepper import Stepper
from llm.layers.decoder import Decoder
from llm.step import Tokens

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
        stepper.runner.wait()

    prompts = timeit.repeat(
        lambda: run(1, len(text)), lambda: stepper.begin(0, text), number=1, repeat=_TRIES
    )
    stepper.begin(0, text)
    run(1, _DECODE_CONTEXT)
    steps = timeit.repeat(lambda: run(_DECODE_STEPS, 1), number=1, repeat=_TRIES)
    return Speed(decode=_DECODE_STEPS / min(steps), prefill=len(text) / min(prompts))


def speed_limit(
    decoder: Decoder, bits: int, length: int, limits: Limits, kv_bits: int = 16
) -> Speed:
    """Decoding must read each weight in use, and a prompt must multiply by it."""
    roofline = Roofline(decoder, limits, bits, kv_bits)
    return Speed(decode=roofline.stream_rate(), prefill=length / roofline.prompt_seconds(length))
