"""Repacks weights into the panels that kernels/tile.h describes."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from llm.backends.cpu.abi import Layout
from llm.backends.cpu.memory import Arena, Memory, round_up
from llm.models.weights import Linear

Floats = NDArray[np.float32]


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

    def matrix(self, linear: Linear) -> PackedMatrix:
        return self._pack(linear, sections=1)

    def gated_matrix(self, gate_then_up: Linear) -> PackedMatrix:
        return self._pack(gate_then_up, sections=2)

    def vector(self, values: torch.Tensor) -> Floats:
        return values.to(torch.float32, copy=True).numpy()

    def _pack(self, linear: Linear, sections: int) -> PackedMatrix:
        """Each panel takes an equal run of outputs from each section of the matrix."""
        run = self._layout.panel // sections
        outputs, inputs = len(linear.weight) // sections, linear.weight.shape[1]

        def by_panel(rows: torch.Tensor) -> torch.Tensor:
            """[panel, section, output in the run, column]"""
            rows = rows.view(sections, outputs, -1)
            if padding := round_up(outputs, run) - outputs:
                rows = torch.nn.functional.pad(rows, (0, 0, 0, padding))
            return rows.view(sections, -1, run, rows.shape[2]).transpose(0, 1)

        # A pair of neighbouring weights moves as one 32-bit word.
        pairs = by_panel(linear.weight.to(torch.bfloat16).view(torch.int32)).permute(0, 3, 1, 2)
        panels = self._arena.take(pairs.numel() * 4)
        torch.from_numpy(panels.view(np.int32)).view(pairs.shape).copy_(pairs)
        bias = None if linear.bias is None else self.vector(by_panel(linear.bias).flatten())
        return PackedMatrix(panels, bias, inputs, outputs)
