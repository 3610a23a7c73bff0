"""The memory in which a step's mixture-of-experts layers note which row goes where."""

from ctypes import addressof

import numpy as np

from llm.backends.cpu import abi
from llm.models.spec import ExpertsSpec


class Routing:
    """For up to `tokens` rows. Layers take turns with it."""

    def __init__(self, spec: ExpertsSpec, tokens: int, tile_rows: int) -> None:
        picks = tokens * spec.active
        in_use = min(spec.count, picks)
        self.capacity = picks + in_use * (tile_rows - 1)  # Each expert's rows start a new tile.
        self._blocks = np.zeros((in_use + picks // tile_rows, 3), np.int32)
        self._places = np.zeros(picks, np.int32)
        self._shares = np.zeros(picks, np.float32)
        self._struct = abi.Routing(
            experts=spec.count,
            active=spec.active,
            normalized=spec.normalized,
            blocks=self._blocks.ctypes.data,
            places=self._places.ctypes.data,
            shares=self._shares.ctypes.data,
        )
        self.address = addressof(self._struct)
