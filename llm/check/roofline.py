"""The least time that a model's work can take on a machine.

A step takes at least the larger of its bytes over the read speed and its operations over the peak.
Only matmuls and attention count as operations, so all else counts against the engine.
"""

from ctypes import byref
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np

from llm.backends.cpu.library import load_kernels
from llm.backends.cpu.limits import Limits
from llm.backends.cpu.state import kv_bytes
from llm.backends.rounding import bits_of
from llm.cache.specs import RecurrentState
from llm.layers.block import declared
from llm.layers.decoder import Decoder, KeepLogitRows
from llm.ops.attention import AttentionSpec
from llm.step import PAGE_TOKENS
from llm.weights.specs import Matrix

# The machine's best. Sizes differ among the builds by 3% at most, in padding and scales.
_BUILD_FOR_SIZES = None


@dataclass(frozen=True)
class Roofline:
    decoder: Decoder
    limits: Limits
    weight_bits: int
    kv_bits: int = 16

    def stream_rate(self) -> float:
        """Tokens a second for one short stream, which reads the weights in use once a token."""
        return self.limits.bytes_read / self.weight_bytes(rows=1)

    def prompt_seconds(self, length: int) -> float:
        # What follows the last state runs only for the rows that need logits.
        stages = chain.from_iterable(self.decoder.executed_layers)
        on_all_rows = tuple(takewhile(lambda stage: not isinstance(stage, KeepLogitRows), stages))
        return length * self._arithmetic_seconds(on_all_rows, range(length))

    def decode_seconds(self, rows: int, positions: range) -> float:
        """For `rows` streams that each decode a token at every one of these positions."""
        read = self.weight_bytes(rows) + rows * self.state_bytes(positions)
        arithmetic = rows * self._arithmetic_seconds(self.decoder, positions)
        return len(positions) * max(read / self.limits.bytes_read, arithmetic)

    def weight_bytes(self, rows: int) -> float:
        """What a step reads, with scales, if its rows choose their experts evenly at random."""
        total = 0.0
        for matrix in declared(Matrix, self.decoder):
            in_use = matrix.count * (1 - (1 - matrix.active / matrix.count) ** rows)
            total += in_use * _packed_bytes(matrix, bits_of(matrix.role, self.weight_bits))
        return total

    def state_bytes(self, positions: range) -> float:
        """The keys, values and recurrent state that a token reads, as a mean over its positions."""
        library = load_kernels(_BUILD_FOR_SIZES)
        cached = sum(
            kv_bytes(library, self.kv_bits, spec.state) / PAGE_TOKENS * _mean_keys(spec, positions)
            for spec in declared(AttentionSpec, self.decoder)
        )
        recurrent = declared(RecurrentState, self.decoder)
        return cached + sum(4 * state.pieces * state.piece_floats for state in recurrent)

    def _arithmetic_seconds(self, blocks: Any, positions: range) -> float:
        """For one token, as a mean over its positions. Values are always multiplied in bf16."""
        seconds = sum(
            self._multiplying(matrix.active_weights, bits_of(matrix.role, self.weight_bits))
            for matrix in declared(Matrix, blocks)
        )
        for spec in declared(AttentionSpec, blocks):
            scores = spec.heads * _mean_keys(spec, positions)
            seconds += self._multiplying(scores * spec.state.key_dim, self.kv_bits)
            seconds += self._multiplying(scores * spec.state.value_dim, 16)
        return seconds

    def _multiplying(self, multiplications: float, bits: int) -> float:
        peak = self.limits.int8_operations if bits < 16 else self.limits.bf16_operations
        return 2 * multiplications / peak


def _packed_bytes(matrix: Matrix, bits: int) -> int:
    library = load_kernels(_BUILD_FOR_SIZES)
    shape = library.structs.Matrix(inputs=matrix.inputs, outputs=matrix.outputs, bits=bits)
    return int(library.functions.packed_bytes(byref(shape)))


def _mean_keys(spec: AttentionSpec, positions: range) -> float:
    each, window = np.array(positions), spec.state.window
    first = window.first_visible(each).clip(0) if window else 0
    return float(np.mean(each + 1 - first))
