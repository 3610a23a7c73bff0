"""Runs a vision tower on the ops' own definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from llm.backends.device import Device
from llm.backends.pieces import Pieces
from llm.backends.tensors.weights import TensorStore
from llm.device_lock import DEVICE_LOCKS
from llm.layers.tower import Tower
from llm.media import Embeddings, Tile
from llm.ops.images import TowerContext
from llm.ops.table import Op, OpTable


class _PausingTable(OpTable):
    """A piece may end before any op."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__("all")
        self._pieces = pieces

    def find(self, op: Op[Any, Any]) -> Callable[..., Any]:
        self._pieces.go_on()
        return super().find(op)


class TensorTowerRunner:
    def __init__(self, tower: Tower, device: Device, dtype: torch.dtype) -> None:
        self._tower = tower
        self.store = TensorStore(device, dtype)
        self._device = device
        self._dtype = dtype

    def encode(self, tiles: list[Tile], is_wanted: Callable[[], bool]) -> Embeddings:
        results = []
        for patches in map(self._tower.patching.cut, tiles):
            with Pieces(DEVICE_LOCKS[self._device.kind], is_wanted) as pieces:
                count, upload = len(patches.values), self._device.upload
                context = TowerContext(_PausingTable(pieces), count, upload, self._dtype)
                context.media = patches.media_inputs
                results.append(self._tower.forward(context, patches))
        return np.concatenate(results)
