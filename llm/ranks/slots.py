"""A slot table in memory that the server shares with the ranks."""

import math
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.backends.cpu.memory import CACHE_LINE, round_up
from llm.step import SlotTable


class TableShape(NamedTuple):
    """The arguments of a `SlotTable`."""

    slots: int
    max_model_len: int
    vocab_size: int
    tables: int

    @property
    def nbytes(self) -> int:
        untouched = vars(SlotTable(*self)).values()
        return sum(round_up(x.nbytes, CACHE_LINE) for x in untouched if isinstance(x, np.ndarray))

    def table_in(self, memory: mmap) -> SlotTable:
        """Every process that calls this finds the same arrays at the same offsets."""
        offset = 0

        def next_array(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
            nonlocal offset
            array = np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
            offset += round_up(array.nbytes, CACHE_LINE)
            return array

        return SlotTable(*self, zeros=next_array)
