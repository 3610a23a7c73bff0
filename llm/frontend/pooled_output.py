"""Turns the row that a pooling model gives for an input into its embedding or its score."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from llm.errors import GenerationError
from llm.step import Floats

_SHORTEST_LENGTH = 1e-12  # A vector of zeros stays one.


@dataclass(frozen=True, kw_only=True)
class PooledOutput:
    width: int  # Only this many of the row's first values are kept.
    activation: Literal["none", "unit_length", "sigmoid"]

    def encode(self, row: Floats) -> bytes:
        """Returns little-endian float32 values."""
        values = row[: self.width].astype(np.float64)
        if not np.isfinite(values).all():
            raise GenerationError("The model produced values that are not finite.")
        if self.activation == "unit_length":
            # Not a dot product, whose order of sums may depend on where the row lies in memory.
            values /= max(np.sqrt(np.square(values).sum()), _SHORTEST_LENGTH)
        elif self.activation == "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
        return values.astype("<f4").tobytes()
