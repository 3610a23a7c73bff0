"""What the back ends in plain tensor code share: the cache, sampling, and having no graphs."""

from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from llm.backends.reference.sampling import sample_row
from llm.engine.rows import BLOCK_TOKENS, Floats, Pick, Rows

Shape = tuple[int, ...]


class EagerBackend:
    captures_graphs = False
    is_exact = False

    def __init__(self, kv_shapes: list[tuple[Shape, Shape]], dtype: torch.dtype) -> None:
        """Each layer has the shape of one token's keys, and of its values."""
        self._kv_shapes = kv_shapes
        self._dtype = dtype
        width = sum(int(np.prod(shape)) for pair in kv_shapes for shape in pair)
        self.block_bytes = BLOCK_TOKENS * width * dtype.itemsize

    def allocate(self, rows: Rows, blocks: int) -> None:
        def reserve(shape: Shape) -> Tensor:
            return torch.empty((blocks * BLOCK_TOKENS, *shape), dtype=self._dtype)

        self._caches = [(reserve(keys), reserve(values)) for keys, values in self._kv_shapes]
        self._rows = rows

    def capture(self, bucket: int) -> NoReturn:
        raise TypeError("this back end has no graphs")

    def view(self, logits: Tensor, index: int) -> Floats:
        return logits[index].numpy()

    def sample(self, logits: Tensor, picks: list[Pick]) -> list[int]:
        return [self._sample(logits[index], row) for index, row in picks]

    def _sample(self, logits: Tensor, row: int) -> int:
        *settings, is_masked = self._rows.sampling[row].item()
        allowed = None
        if is_masked:
            bits = np.unpackbits(self._rows.masks[row], count=len(logits), bitorder="little")
            allowed = torch.from_numpy(bits).bool()
        return sample_row(logits, allowed, *settings)
