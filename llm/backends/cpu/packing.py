"""Repacks weights into the panels that kernels/tile.h describes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from llm.backends.cpu.abi import Layout
from llm.backends.cpu.memory import Arena, Memory, round_up
from llm.engine.rows import Floats
from llm.models.weights import Linear


@dataclass(frozen=True)
class PackedMatrix:
    panels: Memory
    bias: Floats | None
    inputs: int
    outputs: int


class PanelStore:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._arena = Arena()

    def matrix(
        self, linears: Iterable[Linear], count: int = 1, gated: bool = False
    ) -> PackedMatrix:
        sections = 2 if gated else 1
        for index, (weight, bias) in enumerate(linears):
            # A pair of neighbouring weights moves as one 32-bit word.
            words = weight.to(torch.bfloat16).view(torch.int32)
            pairs = self._by_panel(words, sections).permute(0, 3, 1, 2)
            if not index:
                panels = self._arena.take(count * pairs.numel() * 4)
            torch.from_numpy(panels.view(np.int32)).view(count, *pairs.shape)[index] = pairs
            biases = None if bias is None else self.vector(self._by_panel(bias, sections).flatten())
        return PackedMatrix(panels, biases, weight.shape[1], len(weight) // sections)

    def vector(self, values: torch.Tensor) -> Floats:
        return values.to(torch.float32, copy=True).numpy()

    def _by_panel(self, rows: torch.Tensor, sections: int) -> torch.Tensor:
        """[panel, section, output, column]: a panel takes an equal run from each section."""
        run, outputs = self._layout.panel // sections, len(rows) // sections
        rows = rows.view(sections, outputs, -1)
        if padding := round_up(outputs, run) - outputs:
            rows = torch.nn.functional.pad(rows, (0, 0, 0, padding))
        return rows.view(sections, -1, run, rows.shape[2]).transpose(0, 1)
