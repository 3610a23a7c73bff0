"""Runs an op, or any function of a context, by its definition and on the C kernels.

Arguments are float32 tensors, and specs whose weights are tensors. Wherever a kernel should not
read, it finds NaNs: in its buffers' padding, in unwritten pages, and in pages behind a window.
"""

import ctypes
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import accumulate, cycle, zip_longest
from unittest import mock

import numpy as np
import torch

from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.library import CallList
from llm.backends.cpu.ops import KERNELS
from llm.backends.cpu.packing import PanelStore
from llm.backends.cpu.state import SharedState, kv_bytes
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.cpu.workspace import Buffer, Workspace
from llm.cache import layout
from llm.cache.specs import KvState, RecurrentState, State
from llm.layers.block import declared
from llm.ops import attention
from llm.ops.context import EagerContext, KvPages, StatePages, TokenInputs
from llm.ops.rope import Rope, rotation
from llm.ops.table import OpTable
from llm.runner.graphs.buckets import ForwardBatch
from llm.step import PAGE_TOKENS, Chunk, ChunkStates, SlotTable, pages_for
from llm.weights.specs import Linear, Matrix, StoredPart, Vector
from tests.support.coded import Stored
from tests.support.kernels import kernels_for

SLOTS, MAX_LENGTH = 3, 640
BF16_ROUNDING = 2**-8
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in both bf16 and float32.
_RECURRENT_ENTRIES = 32


def randn(*shape, spread=1.0):
    """Random values that bf16 holds exactly, so that no build rounds them."""
    return (torch.randn(shape) * spread).bfloat16().float()


def vector(values):
    return Vector(name=None, shape=values.shape, data=values.flatten())


def random_matrix(outputs, inputs, *, count=1, has_bias=False, **options):
    weight = randn(count * outputs, inputs, spread=inputs**-0.5)
    data = Linear(weight, randn(count * outputs) if has_bias else None)
    return Matrix(inputs=inputs, outputs=outputs, layouts=(), count=count, data=data, **options)


def random_rope(pairs, distance=None, **options):
    frequencies = vector(torch.rand(2, pairs) ** 4)
    return Rope(pairs=pairs, distance=distance or pairs, frequencies=frequencies, **options)


def row_errors(actual, expected):
    """The length of each row's error, as a share of the row's own length."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_close(actual, expected, rounding=0.0):
    """Allows for float32 sums in another order, and for this much rounding of each result."""
    spread = expected.square().mean().sqrt().item()
    torch.testing.assert_close(actual, expected, rtol=rounding + 2e-6, atol=1e-5 * spread)


def whole_texts(lengths):
    return [Chunk(slot, 0, length, 0, True) for slot, length in enumerate(lengths)]


def by_definition(op, *args, chunks=None, tokens=None, second_starts=()):
    """In float32, except that keys and values are rounded to bf16, as the kernels cache them."""
    chunks = chunks or whole_texts([_rows_of(args)])
    pages = pages_for(max(chunk.start + chunk.length for chunk in chunks))
    page_tables = np.arange(len(chunks) * pages).reshape(1, -1, pages)
    for state in declared(KvState, args):
        keys = torch.zeros(page_tables.size, PAGE_TOKENS, state.kv_heads, state.key_dim)
        values = keys[..., -state.value_dim :]
        if not state.values_in_keys:
            values = torch.zeros(*keys.shape[:-1], state.value_dim)
        state.data = KvPages(keys, values, table=0)
    for state in declared(RecurrentState, args):
        state.data = StatePages(torch.zeros(0), None, state.pieces, state.piece_floats)
    places = [(chunk, chunk.start + at) for chunk in chunks for at in range(chunk.length)]
    wants_logits = [at >= chunk.start + chunk.length - chunk.logits for chunk, at in places]
    inputs = TokenInputs(
        tokens=tokens,
        positions=torch.tensor([at for _, at in places]),
        is_long=torch.tensor([chunk.is_long for chunk, _ in places]),
        logit_rows=torch.tensor(wants_logits).nonzero()[:, 0],
    )
    context = EagerContext(
        OpTable(definitions="all"),
        inputs,
        chunks=chunks,
        states=[ChunkStates(None, {})] * len(chunks),
        page_tables=page_tables,
        upload=torch.from_numpy,
        second_starts=second_starts,
    )
    with mock.patch.object(attention, "prepare_heads", _prepare_rounded_heads):
        return _call(context, op, args)


class Kernels:
    """One build, with a cache for the states that `specs` declare, in scattered pages.

    Its pages begin `cache_offset` bytes into the cache. `page_bytes` overrides their size.
    """

    def __init__(
        self,
        build,
        *specs,
        bits=16,
        kv_bits=16,
        threads=1,
        vocab_size=1,
        page_bytes=None,
        cache_offset=0,
        max_length=MAX_LENGTH,
    ):
        self.library = library = kernels_for(build)
        # Some builds round what a matmul will read to bf16.
        self.rounding = BF16_ROUNDING if library.layout.operand_bytes == 2 else 0.0
        self._pool = ThreadPool(library, threads)
        self._store = PanelStore(library, self._pool, bits)
        self._loaded = {state: replace(state) for state in declared(State, specs)}
        states = [*self._loaded.values()] or [KvState(kv_heads=1, key_dim=2, value_dim=2)]
        choose_size = (lambda runs: page_bytes) if page_bytes else layout._best_page_bytes
        with mock.patch.object(layout, "_best_page_bytes", choose_size):
            self.layout = layout.CacheLayout(states, partial(kv_bytes, library, kv_bits))
        self.slots = SlotTable(SLOTS, max_length, vocab_size, self.layout.tables)
        tables = self.slots.page_tables
        first = -(-cache_offset // self.layout.page_bytes)
        count = tables.size + _RECURRENT_ENTRIES * self.layout.state_pages
        self._state = SharedState(
            library,
            self.layout,
            self.slots,
            pages=first + count,
            vocab_size=vocab_size,
            threads=threads,
            kv_bits=kv_bits,
        )
        self._pages = self._state.cache.reshape(first + count, -1)
        self._used_pages = self._pages[first:]
        self._used_pages[:] = _NAN_BYTE
        order = first + np.random.default_rng(0).permutation(count)
        tables.flat = order[: tables.size]
        self._entries = cycle(order[tables.size :].reshape(_RECURRENT_ENTRIES, -1).tolist())

    @property
    def written_pages(self):
        return int((self._used_pages != _NAN_BYTE).any(axis=1).sum())

    @property
    def has_split_work(self):
        return bool(self._state.partials.any())

    def load(self, spec):
        """A copy of a spec, whose weights and states are in the kernels' own form."""
        if isinstance(spec, tuple):
            return tuple(map(self.load, spec))
        if not is_dataclass(spec):
            return spec
        if spec not in self._loaded:
            if isinstance(spec, Matrix):
                changes = {"data": self._store.matrix(spec, _stack_of(spec))}
            elif isinstance(spec, Vector):
                changes = {"data": self._store.vector(spec.data)}
            else:
                changes = {each.name: self.load(getattr(spec, each.name)) for each in fields(spec)}
            self._loaded[spec] = replace(spec, **changes)
        return self._loaded[spec]

    def run(self, op, *args, chunks=None, states=(), in_tiles=False):
        """Runs one step. With `in_tiles`, the tensors arrive in the form that a matmul reads."""
        state, chunks = self._state, chunks or whole_texts([_rows_of(args)])
        state.stage(ForwardBatch(chunks, bucket=None, states=states))
        self._spoil_pages_behind_windows(chunks)
        context = KernelContext(
            KERNELS,
            self.library,
            state,
            state.step.token_count,
            lambda call: self._pool.run(CallList([call])),
        )
        context.workspace = _SpoiledWorkspace()

        def feed(x):
            buffer = context.floats(x.shape[1], context.token_rows)
            _rows_in(buffer)[:] = x.numpy()
            return context.as_operands(buffer) if in_tiles else buffer

        loaded = tuple(feed(each) if torch.is_tensor(each) else self.load(each) for each in args)
        result = _call(context, op, loaded)
        if isinstance(result, Buffer):
            return torch.tensor(_rows_in(context.as_floats(result)))
        return torch.tensor(result[: state.step.token_count])

    def run_in_steps(self, op, *args, cuts, rejected=0):
        """Runs texts whose rows follow each other. `cuts` has the lengths of each one's chunks.

        With `rejected`, each chunk ends in that many tokens of NaNs, which the next one replaces.
        Each step is then also tried once with only NaNs, as an abandoned step might leave it.
        """
        first_rows = list(accumulate(map(sum, cuts), initial=0))
        nan_row = first_rows[-1]
        computed, sources, results = [0] * len(cuts), [None] * len(cuts), {}
        for lengths in zip_longest(*cuts):
            chunks, states, rows = [], [], []
            for slot, length in enumerate(lengths):
                if not length:
                    continue
                start, end = computed[slot], computed[slot] + length
                targets = {end + extra: next(self._entries) for extra in range(rejected + 1)}
                chunks.append(Chunk(slot, start, length + rejected, 0, True))
                states.append(ChunkStates(sources[slot], targets))
                rows += [first_rows[slot] + at for at in range(start, end)] + [nan_row] * rejected
                computed[slot], sources[slot] = end, targets[end]
            run = partial(self.run, op, chunks=chunks, states=states)
            if rejected:
                run(*_pick_rows(args, [nan_row] * len(rows)))
            results.update(zip(rows, run(*_pick_rows(args, rows)), strict=True))
        return torch.stack([results[row] for row in range(nan_row)])

    def _spoil_pages_behind_windows(self, chunks):
        for group in self.layout.groups:
            tables = self.slots.page_tables[group.first_table :][: group.entry_pages]
            for chunk in chunks if group.window else ():
                behind = max(0, group.window.first_visible(chunk.start)) // PAGE_TOKENS
                self._pages[tables[:, chunk.slot, :behind]] = _NAN_BYTE


class _SpoiledWorkspace(Workspace):
    def allocate(self, size):
        allocation = super().allocate(size)
        ctypes.memset(allocation.address, _NAN_BYTE, size)
        return allocation


def _call(context, op, args):
    context.rotations = {rope: rotation(context, rope) for rope in declared(Rope, args)}
    return op(context, *args)


def _prepare_rounded_heads(*args, prepare=attention.prepare_heads):
    queries, *cached = prepare(*args)
    return queries, *(each if each is None else each.bfloat16().float() for each in cached)


def _rows_of(args):
    return len(next(filter(torch.is_tensor, args)))


def _pick_rows(args, rows):
    """The row after a tensor's last is all NaNs."""

    def pick(x):
        return torch.cat([x, torch.full_like(x[:1], torch.nan)])[rows]

    return [pick(each) if torch.is_tensor(each) else each for each in args]


def _rows_in(buffer):
    struct = buffer.struct
    count = ctypes.c_int32.from_address(struct.count).value
    floats = (ctypes.c_float * (count * struct.stride)).from_address(struct.data)
    return np.frombuffer(floats, np.float32).reshape(count, struct.stride)[:, : struct.width]


def _stack_of(matrix):
    if isinstance(matrix.data, Stored):
        return matrix.data.stack
    weight, bias = matrix.data
    if matrix.count == 1:
        return [[StoredPart(weight, bias)]]
    biases = [None] * matrix.count if bias is None else bias.chunk(matrix.count)
    return [[each] for each in map(StoredPart, weight.chunk(matrix.count), biases)]
