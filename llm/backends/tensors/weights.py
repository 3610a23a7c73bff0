"""Weights as tensors on a device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.errors import LoadError
from llm.models.weights import Linear, Role


class TensorStore:
    """A stack of experts is one linear, with each expert's outputs after the last one's."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def matrix(self, linears: Iterable[Linear], count: int = 1, role: Role = "plain") -> Linear:
        weights, (bias, *_) = zip(*linears, strict=True)
        if count > 1 and bias is not None:
            raise LoadError("experts with biases need --backend cpu or transformers")
        weight = torch.cat(weights) if count > 1 else weights[0]
        return Linear(self._copy(weight), None if bias is None else self._copy(bias))

    def vector(self, values: Tensor) -> Tensor:
        return self._device.copy(values, torch.float32)

    def _copy(self, values: Tensor) -> Tensor:
        return self._device.copy(values, self._dtype)
