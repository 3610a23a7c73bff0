"""Packs weights, and quantizes them, into the panels that kernels/matrix.h finds."""

from collections.abc import Iterable, Sequence
from ctypes import addressof, byref

import numpy as np
import torch

from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.memory import Arena, round_up
from llm.backends.cpu.thread_pool import ThreadPool
from llm.device_lock import DEVICE_LOCKS
from llm.step import Floats
from llm.weights.specs import Linear, Matrix, Role, StoredPart, dense_linear

_FEWEST_BITS: dict[Role, int] = {"precise": 16, "vocabulary": 8}
_SAMPLED_ROWS = 512


def bits_of(role: Role, asked: int) -> int:
    return max(asked, _FEWEST_BITS.get(role, 0))


class PackedMatrix:
    """The `data` of a matrix: its C struct, and the memory that the struct points into."""

    def __init__(self, spec: Matrix, bits: int, library: KernelLibrary, arena: Arena) -> None:
        self.bits = bits
        self.outputs = spec.outputs // 2 if spec.is_gated else spec.outputs
        self._library = library
        self._struct = struct = library.structs.Matrix(
            inputs=spec.inputs, outputs=self.outputs, bits=bits, is_gated=spec.is_gated
        )
        self.address = addressof(struct)
        size = library.functions.packed_bytes(byref(struct))
        self._panels = arena.take(spec.count * size).reshape(spec.count, size)
        self._input_scales = np.ones(
            (spec.count, round_up(spec.inputs, library.layout.segment)), "f4"
        )
        self._biases: Floats | None = None
        struct.panels = self._panels.ctypes.data
        struct.input_scales = self._input_scales.ctypes.data

    def fill(self, index: int, linear: Linear, pool: ThreadPool) -> None:
        """Packs one matrix of the stack."""
        library, weight = self._library, linear.weight.to(torch.bfloat16).contiguous()
        if index == 0:
            pool.place_weights(self._panels)
        if self.bits < 16:
            # Rotating both the activations and the weights multiplies by the segment's size.
            scales = _balancing_scales(weight) / library.layout.segment
            self._input_scales[index, : len(scales)] = scales
        one = library.structs.Matrix.from_buffer_copy(self._struct)
        one.panels = self._panels[index].ctypes.data
        one.input_scales = self._input_scales[index].ctypes.data
        pool.run(CallList([library.call("pack", weights=weight.data_ptr(), matrix=one)]))
        if linear.bias is not None:
            bias = self._in_panel_order(linear.bias.float().numpy())
            if self._biases is None:
                self._biases = np.zeros((len(self._panels), len(bias)), np.float32)
                self._struct.bias = self._biases.ctypes.data
            self._biases[index] = bias

    def _in_panel_order(self, bias: Floats) -> Floats:
        sections = bias.reshape(-1, self.outputs)
        run = self._library.layout.panel // len(sections)
        padded = np.pad(sections, ((0, 0), (0, -self.outputs % run)))
        return padded.reshape(len(sections), -1, run).transpose(1, 0, 2).flatten()


class PanelStore:
    def __init__(self, library: KernelLibrary, pool: ThreadPool, bits: int) -> None:
        self._library = library
        self._pool = pool
        self._bits = bits
        self._arena = Arena()

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> PackedMatrix:
        packed = PackedMatrix(spec, bits_of(spec.role, self._bits), self._library, self._arena)
        for index, parts in enumerate(stack):
            linear = dense_linear(parts, torch.bfloat16)
            with DEVICE_LOCKS["cpu"]:
                packed.fill(index, linear, self._pool)
        return packed

    def vector(self, values: torch.Tensor) -> Floats:
        return values.to(torch.float32, copy=True).numpy()


def _balancing_scales(weight: torch.Tensor) -> Floats:
    """Moves half of the difference in size between the columns over to the activations.

    Models keep small weights for inputs that are large, and rounding would drown those weights.
    In NumPy, whose sums do not depend on the number of threads.
    """
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)].float().numpy()
    squares = np.square(np.nan_to_num(sample, copy=False).clip(-1e15, 1e15, sample), sample)
    squares /= squares.sum(axis=1, keepdims=True) + 1e-30
    scales: Floats = np.clip(squares.mean(axis=0) * weight.shape[1], 1e-4, None) ** 0.25
    return scales
