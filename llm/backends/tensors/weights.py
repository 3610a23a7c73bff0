"""Weights as tensors on a device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.weights.specs import Linear, Matrix, StoredPart, dense_linear


class TensorStore:
    """A stack of matrices becomes one linear, with each one's outputs after the last one's."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> Linear:
        weights, biases = zip(*(dense_linear(each, self._dtype) for each in stack), strict=True)
        if all(bias is None for bias in biases):
            return Linear(self._joined(weights))
        zeros = torch.zeros(spec.outputs)
        return Linear(
            self._joined(weights), self._joined([zeros if b is None else b for b in biases])
        )

    def vector(self, values: Tensor) -> Tensor:
        return self._device.copy(values, torch.float32)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return self._device.copy(
            torch.cat(list(parts)) if len(parts) > 1 else parts[0], self._dtype
        )
