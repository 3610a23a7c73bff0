"""Packs weights, and quantizes them, into the panels that kernels/matrix.h finds."""

from collections.abc import Iterable
from ctypes import addressof, byref

import numpy as np
import torch

from llm.backends.cpu.abi import Matrix, Op
from llm.backends.cpu.library import Kernels, ThreadPool
from llm.backends.cpu.memory import Arena, round_up
from llm.device_lock import DEVICE_LOCKS
from llm.models.weights import Linear, Role
from llm.step import Floats

# An error in these changes which expert or which token wins.
_FEWEST_BITS: dict[Role, int] = {"router": 16, "vocabulary": 8}


def bits_of(role: Role, asked: int) -> int:
    return max(asked, _FEWEST_BITS.get(role, 0))


_SAMPLED_ROWS = 512


class PackedMatrix:
    """`count` matrices of one shape, and the memory that their C struct points into."""

    def __init__(self, struct: Matrix, count: int, kernels: Kernels, arena: Arena) -> None:
        self.inputs, self.outputs, self.bits = struct.inputs, struct.outputs, struct.bits
        self.address = addressof(struct)
        self._struct = struct
        self._kernels = kernels
        size = kernels.library.packed_bytes(byref(struct))
        self._panels = arena.take(count * size).reshape(count, size)
        self._input_scales = np.ones((count, round_up(self.inputs, kernels.layout.group)), "f4")
        struct.panels = self._panels.ctypes.data
        struct.input_scales = self._input_scales.ctypes.data

    def fill(self, index: int, linear: Linear, team: ThreadPool) -> None:
        weight = linear.weight.to(torch.bfloat16).contiguous()
        if self.bits < 16:
            # The rotation of operands and that of weights together multiply by the group's size.
            scales = _balancing_scales(weight) / self._kernels.layout.group
            self._input_scales[index, : self.inputs] = scales
        one = Matrix.from_buffer_copy(self._struct)
        one.panels = self._panels[index].ctypes.data
        one.input_scales = self._input_scales[index].ctypes.data
        pack = self._kernels.address("pack")
        team.run(Op(kernel=pack, input=weight.data_ptr(), matrix=addressof(one)))
        if linear.bias is not None:
            self._bias = self._in_panel_order(linear.bias.float().numpy())
            self._struct.bias = self._bias.ctypes.data

    def _in_panel_order(self, bias: Floats) -> Floats:
        sections = bias.reshape(-1, self.outputs)
        run = self._kernels.layout.panel // len(sections)
        padded = np.pad(sections, ((0, 0), (0, -self.outputs % run)))
        return padded.reshape(len(sections), -1, run).transpose(1, 0, 2).flatten()


class PanelStore:
    def __init__(self, kernels: Kernels, team: ThreadPool, bits: int) -> None:
        self._kernels = kernels
        self._team = team
        self._bits = bits
        self._arena = Arena()

    def matrix(
        self, linears: Iterable[Linear], count: int = 1, role: Role = "plain"
    ) -> PackedMatrix:
        bits, is_gated = bits_of(role, self._bits), role == "gated"
        for index, linear in enumerate(linears):
            if not index:
                rows, inputs = linear.weight.shape
                struct = Matrix(inputs, rows // 2 if is_gated else rows, bits, is_gated)
                packed = PackedMatrix(struct, count, self._kernels, self._arena)
            with DEVICE_LOCKS["cpu"]:
                packed.fill(index, linear, self._team)
        return packed

    def vector(self, values: torch.Tensor) -> Floats:
        return values.to(torch.float32, copy=True).numpy()


def _balancing_scales(weight: torch.Tensor) -> Floats:
    """Moves half of the difference in size between the columns over to the operands.

    Models keep small weights for inputs that are large, and rounding would drown those weights.
    In NumPy, whose sums do not depend on the number of threads.
    """
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)].float().numpy()
    squares = np.square(np.nan_to_num(sample, copy=False).clip(-1e15, 1e15, sample), sample)
    squares /= squares.sum(axis=1, keepdims=True) + 1e-30
    scales: Floats = np.clip(squares.mean(axis=0) * weight.shape[1], 1e-4, None) ** 0.25
    return scales
