"""Weights as tensors on a device."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.device_lock import DEVICE_LOCKS
from llm.weights.quantized import Quantized, Weight, dense
from llm.weights.specs import Linear, Matrix, StoredPart, joined_bias

# A load converts this many at a time, which bounds its memory on the host and on the device.
WEIGHTS_AT_ONCE = 1 << 24


def matrix_bytes(dtype: torch.dtype, spec: Matrix, bits: int) -> int:
    """Of one matrix of a stack. Below 16 `bits`, each 32 weights have a scale in float16."""
    return int(spec.inputs * spec.outputs * (dtype.itemsize if bits == 16 else (bits + 0.5) / 8))


class TensorStore:
    """A stack of matrices becomes one linear, with each one's outputs after the last one's."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        # The names of formats. A `precise` matrix is dense on every back end, and is not counted.
        self.kept: set[str] = set()
        self.dequantized: set[str] = set()
        self.dequantized_bytes = 0

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> Any:
        return self._dense(spec, stack)

    def vector(self, values: Tensor) -> Tensor:
        return self._device.copy(values, torch.float32)

    def _dense(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> Linear:
        with DEVICE_LOCKS[self._device.kind]:
            joined = self._device.empty([spec.count * spec.outputs, spec.inputs], self._dtype)
        biases, first = [], 0
        for parts in stack:
            biases.append(joined_bias(parts))
            for weight, _ in parts:
                self._copy(weight, joined, first)
                first += weight.shape[0]
                if isinstance(weight, Quantized) and spec.role != "precise":
                    self.dequantized.add(weight.format.name)
                    self.dequantized_bytes += weight.shape[0] * spec.inputs * self._dtype.itemsize
        return Linear(joined, self._bias(spec, biases))

    def _copy(self, weight: Weight, joined: Tensor, first: int) -> None:
        step = max(1, WEIGHTS_AT_ONCE // joined.shape[1])
        for start in range(0, weight.shape[0], step):
            piece = dense(weight[start : start + step], self._dtype).to(self._dtype)
            with DEVICE_LOCKS[self._device.kind]:
                joined.narrow(0, first + start, len(piece)).copy_(piece)
                self._device.wait()  # A Gaudi would otherwise keep every piece until it launches.

    def _bias(self, spec: Matrix, biases: list[Tensor | None]) -> Tensor | None:
        if all(bias is None for bias in biases):
            return None
        zeros = torch.zeros(spec.outputs)
        joined = torch.cat([zeros if bias is None else bias for bias in biases])
        return self._device.copy(joined, self._dtype)
