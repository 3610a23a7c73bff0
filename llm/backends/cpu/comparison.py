"""Chooses the build to serve with, and first compares one on rare instructions with a plain one."""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch

from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.library import (
    CallList,
    KernelLibrary,
    load_kernels,
    supported_instruction_sets,
)
from llm.backends.cpu.memory import round_up
from llm.backends.cpu.ops import KERNELS
from llm.backends.cpu.packing import PanelStore
from llm.backends.cpu.state import SharedState
from llm.backends.cpu.thread_pool import ThreadPool
from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState
from llm.errors import LoadError
from llm.ops.linear import linear
from llm.step import Floats, SlotTable
from llm.weights.specs import Matrix, StoredPart

log = logging.getLogger(__name__)

PLAIN_BUILDS = {"amx": "avx512_vnni", "avx_vnni": "avx2", "neon_i8mm": "neon"}

# 4-bit weights are looked up as bytes, so they meet no other instruction.
_WEIGHT_TYPES = {16: "bf16", 8: "int8"}
# Whole tiles and a part of one, in every direction. The depth takes two slices.
_MANY_ROWS, _OUTPUTS, _INPUTS = 41, 40, 838
# As a share of the results' root mean square. Sums in another order differ far less.
_TOLERANCE = 2e-4
# The avx2 build rounds 8-bit inputs on a coarser scale; see PAIRS_SATURATE in kernels/dot.h.
_WIDER_TOLERANCES = {("avx2", 8): 0.08}


def choose_kernels(instruction_set: str | None) -> KernelLibrary:
    """The best build that multiplies correctly. One that was asked for is never replaced."""
    if not instruction_set:
        return load_kernels(_best_correct_build())
    library = load_kernels(instruction_set)
    if difference := _find_difference(instruction_set):
        raise LoadError(f"{difference}; leave out instruction-set, or name another")
    return library


@cache
def _best_correct_build() -> str:
    name, *others = supported_instruction_sets()
    while difference := _find_difference(name):
        name = others.pop(0)
        log.warning("%s, so the %s kernels take their place", difference, name)
    return name


def _find_difference(name: str) -> str | None:
    if not (plain := PLAIN_BUILDS.get(name)):
        return None
    expected = _sample_products(load_kernels(plain))
    for (rows, bits), product in _sample_products(load_kernels(name)).items():
        right = expected[rows, bits]
        error = np.abs(product - right).max() / np.sqrt(np.square(right).mean())
        if not error <= _WIDER_TOLERANCES.get((plain, bits), _TOLERANCE):  # A NaN fails too.
            return (
                f"on this CPU the {name} kernels differ from the {plain} kernels beyond rounding "
                f"(relative error {error:.1e} in a {rows}-row {_WEIGHT_TYPES[bits]} matmul)"
            )
    return None


def _sample_products(library: KernelLibrary) -> dict[tuple[int, int], Floats]:
    # Some builds round their inputs to bf16, so these are rounded already.
    values = np.random.default_rng(0).standard_normal((_MANY_ROWS + _OUTPUTS, _INPUTS), np.float32)
    values.view(np.uint32)[:] &= 0xFFFF0000
    x, weights = values[:_MANY_ROWS], StoredPart(torch.from_numpy(values[_MANY_ROWS:]))
    pool, products = ThreadPool(library, 1), {}
    for bits in _WEIGHT_TYPES:
        matrix = Matrix(inputs=_INPUTS, outputs=_OUTPUTS, layouts=())
        matrix.data = PanelStore(library, pool, bits).matrix(matrix, [[weights]])
        for rows in (1, _MANY_ROWS):
            products[rows, bits] = _multiply(library, pool, x[:rows], matrix)
    return products


def _multiply(library: KernelLibrary, pool: ThreadPool, x: Floats, matrix: Matrix) -> Floats:
    # A context needs a cache, though a matmul does not read it.
    layout = CacheLayout([KvState(kv_heads=1, key_dim=2, value_dim=2)], lambda _: 1024)
    state = SharedState(
        library, layout, SlotTable(1, 1, 1), pages=1, vocab_size=1, threads=1, kv_bits=16
    )
    state.step.token_count = rows = len(x)
    context = KernelContext(KERNELS, library, state, rows, lambda call: pool.run(CallList([call])))
    inputs, outputs = (
        np.zeros((rows, round_up(width, library.layout.panel)), np.float32)[:, :width]
        for width in (matrix.inputs, matrix.outputs)
    )
    inputs[:] = x
    source: Any = context.view(inputs, context.token_rows)
    onto: Any = context.view(outputs, context.token_rows)
    linear(context, source, matrix, onto)
    return outputs
