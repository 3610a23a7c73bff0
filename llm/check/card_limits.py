"""Measures how fast a card can read its memory and multiply."""

import math
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from llm.backends.cpu.limits import Limits
from llm.backends.device import Device

_MOST_BYTES = 4 << 30
_WIDEST_MATRIX = 8192
_RUNS = _TRIES = 3


def measure_card(device: Device) -> Limits:
    def best_rate(amount: int, work: Callable[[], Tensor]) -> float:
        def run() -> None:
            results = []  # A lazy device skips what nobody keeps.
            for _ in range(_RUNS):
                results.append(work())
                device.launch()
            device.wait()

        return amount * _RUNS / min(timeit.repeat(run, number=1, repeat=_TRIES))

    size = min(_MOST_BYTES, device.free_memory() // 8)
    memory = device.empty([size // 4], torch.float32).fill_(1)
    side = min(_WIDEST_MATRIX, math.isqrt(size // 16))
    matrix = device.copy(torch.randn(side, side), torch.bfloat16)
    return Limits(best_rate(size, memory.sum), best_rate(2 * side**3, lambda: matrix @ matrix), 0)
