"""Packs weights into the panels that kernels/matrix.h finds.

A dense matrix may be quantized on the way. A quantized one keeps its file's codes and scales.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from ctypes import addressof, byref
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llm.backends.cpu.coding import Coding, coding_for
from llm.backends.cpu.library import Call, CallList, KernelLibrary
from llm.backends.cpu.memory import Arena, round_up
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.rounding import bits_of, kept_format
from llm.device_lock import DEVICE_LOCKS
from llm.step import Floats
from llm.weights.quantized import Quantized, Weight, format_of
from llm.weights.specs import Matrix, StoredPart, dense_linear, joined_bias

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 512


def packed_bytes(library: KernelLibrary, spec: Matrix, bits: int) -> int:
    """Of one matrix of a stack, if it is stored dense."""
    return int(library.functions.packed_bytes(byref(_matrix_struct(library, spec, bits))))


def _matrix_struct(library: KernelLibrary, spec: Matrix, bits: int) -> Any:
    outputs = spec.outputs // 2 if spec.is_gated else spec.outputs
    return library.structs.Matrix(
        inputs=spec.inputs, outputs=outputs, bits=bits, is_gated=spec.is_gated
    )


class PackedMatrix:
    """The `data` of a matrix: its C struct, and the memory that the struct points into."""

    def __init__(
        self, spec: Matrix, form: int | Coding, library: KernelLibrary, arena: Arena
    ) -> None:
        """`form` is the bits to round dense weights to, or the coding of quantized ones."""
        self.coding = form if isinstance(form, Coding) else None
        self.bits = form if isinstance(form, int) else form.format.codes.bits
        self.has_integers = not self.coding.format.has_floats if self.coding else self.bits < 16
        self._library = library
        self._struct = struct = _matrix_struct(library, spec, self.bits)
        self.outputs: int = struct.outputs
        self.is_gated = spec.is_gated
        self.adapter_index: int | None = None  # Set if the model is served with adapters.
        struct.coding = self.coding and self.coding.address
        self.address = addressof(struct)
        size = library.functions.packed_bytes(byref(struct))
        self._panels = arena.take(spec.count * size).reshape(spec.count, size)
        self.nbytes = self._panels.nbytes
        struct.panels = self._panels.ctypes.data
        if not self.coding:
            padded = round_up(spec.inputs, library.layout.segment)
            self._input_scales = np.ones((spec.count, padded), "f4")
            struct.input_scales = self._input_scales.ctypes.data
        self._input_orders: NDArray[np.int32] | None = None
        self._biases: Floats | None = None

    def fill(self, index: int, parts: Sequence[StoredPart], pool: ThreadPool) -> None:
        """Packs one matrix of the stack."""
        if index == 0:
            pool.place_weights(self._panels)
        one = self._library.structs.Matrix.from_buffer_copy(self._struct)
        one.panels = self._panels[index].ctypes.data
        if self.coding:
            weights = [part.weight for part in parts if isinstance(part.weight, Quantized)]
            self._repack(one, weights, self.coding, pool)
            self._set_input_order(index, weights[0].input_order)
        else:
            self._pack(index, one, dense_linear(parts, torch.bfloat16).weight, pool)
        if (bias := joined_bias(parts)) is not None:
            ordered = self.in_panel_order(bias.float().numpy())
            if self._biases is None:
                self._biases = np.zeros((len(self._panels), len(ordered)), np.float32)
                self._struct.bias = self._biases.ctypes.data
            self._biases[index] = ordered

    def _pack(self, index: int, one: Any, weight: torch.Tensor, pool: ThreadPool) -> None:
        weight = weight.to(torch.bfloat16).contiguous()
        if self.bits < 16:
            # Rotating both the activations and the weights multiplies by the segment's size.
            scales = _balancing_scales(weight) / self._library.layout.segment
            self._input_scales[index, : len(scales)] = scales
        one.input_scales = self._input_scales[index].ctypes.data
        _run(pool, self._library.call("pack", weights=weight.data_ptr(), matrix=one))

    def _repack(self, one: Any, parts: list[Quantized], coding: Coding, pool: ThreadPool) -> None:
        """It takes each row by its address, so that the parts need no joining."""
        blocks = [each.blocks.flatten(1).contiguous() for each in parts]
        row_bytes = blocks[0].shape[1]
        rows = np.concatenate([x.data_ptr() + np.arange(len(x)) * row_bytes for x in blocks])
        call = self._library.call(
            "repack",
            rows=rows.ctypes.data,
            row_bytes=row_bytes,
            superblock_bytes=coding.superblock_bytes,
            moves=coding.moves.ctypes.data,
            move_count=len(coding.moves),
            flips=coding.flips.ctypes.data,
            matrix=one,
        )
        _run(pool, call)

    def _set_input_order(self, index: int, order: torch.Tensor | None) -> None:
        if order is None:
            return
        if self._input_orders is None:
            in_order = np.arange(len(order), dtype=np.int32)
            self._input_orders = np.tile(in_order, (len(self._panels), 1))
            self._struct.input_orders = self._input_orders.ctypes.data
        self._input_orders[index] = order.numpy()

    def in_panel_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Takes a value for each row of the unpacked matrix. Padding gets zeros."""
        sections = values.reshape(-1, self.outputs)
        run = self._library.layout.panel // len(sections)
        padded = np.pad(sections, ((0, 0), (0, -self.outputs % run)))
        return padded.reshape(len(sections), -1, run).transpose(1, 0, 2).flatten()


# The `data` of a matrix whose parts differ in form: pieces whose outputs follow each other.
Pieces = tuple[PackedMatrix, ...]


class PanelStore:
    def __init__(self, library: KernelLibrary, pool: ThreadPool, bits: int) -> None:
        self._library = library
        self._pool = pool
        self._bits = bits
        self._arena = Arena()
        self.coded_bytes: Counter[Coding] = Counter()

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> PackedMatrix | Pieces:
        rest = iter(stack)
        first = next(rest)
        if not any(kept_format(part.weight, spec.role, self._bits) for part in first):
            return self._packed(spec, bits_of(spec.role, self._bits), chain([first], rest))
        matrices = [first, *rest]
        cuts = [
            at
            for at in range(1, len(first))
            if not all(_can_join(each[at - 1].weight, each[at].weight) for each in matrices)
        ]
        if not cuts:
            return self._piece(spec, matrices)
        pieces = []
        for start, end in pairwise([0, *cuts, len(first)]):
            outputs = sum(part.weight.shape[0] for part in first[start:end])
            piece = replace(spec, outputs=outputs, is_gated=False)
            pieces.append(self._piece(piece, [each[start:end] for each in matrices]))
        return tuple(pieces)

    def vector(self, values: torch.Tensor) -> Floats:
        return values.to(torch.float32, copy=True).numpy()

    def _piece(self, spec: Matrix, stack: list[Sequence[StoredPart]]) -> PackedMatrix:
        block_format, *others = {kept_format(x[0].weight, spec.role, self._bits) for x in stack}
        if others:
            name = spec.layouts[0][0].name.format("N")
            log.warning("the experts of %s differ in format, so they are dequantized", name)
            return self._packed(spec, 16, stack)
        if not block_format:
            return self._packed(spec, bits_of(spec.role, self._bits), stack)
        return self._packed(spec, coding_for(block_format, self._library), stack)

    def _packed(
        self, spec: Matrix, form: int | Coding, stack: Iterable[Sequence[StoredPart]]
    ) -> PackedMatrix:
        packed = PackedMatrix(spec, form, self._library, self._arena)
        for index, parts in enumerate(stack):
            packed.fill(index, parts, self._pool)
        if packed.coding:
            self.coded_bytes[packed.coding] += packed.nbytes
        return packed


def _run(pool: ThreadPool, call: Call) -> None:
    with DEVICE_LOCKS["cpu"]:
        pool.run(CallList([call]))


def _can_join(first: Weight, second: Weight) -> bool:
    if not (isinstance(first, Quantized) and isinstance(second, Quantized)):
        return format_of(first) is format_of(second)
    if first.input_order is None or second.input_order is None:
        return first.format == second.format and first.input_order is second.input_order
    return first.format == second.format and torch.equal(first.input_order, second.input_order)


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
