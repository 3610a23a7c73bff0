"""Runs a vision tower on the C kernels, and registers the ops that only images need."""

import ctypes
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.library import Call, CallList, KernelLibrary
from llm.backends.cpu.ops import KERNELS
from llm.backends.cpu.packing import PanelStore
from llm.backends.cpu.state import SharedState
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.cpu.workspace import Buffer, RowSet, Workspace
from llm.backends.pieces import SHORTEST_SECONDS, Pieces
from llm.cache.layout import CacheLayout
from llm.device_lock import DEVICE_LOCKS
from llm.layers.tower import Tower
from llm.media import Embeddings, Positions, Tile
from llm.ops import images
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import Chunk, Floats, SlotTable
from llm.weights.specs import Vector

# Fewer would leave threads idle at the end of a range of tasks.
_FEWEST_TASKS_A_THREAD = 2


class CpuTowerRunner:
    """A tile is a step of one chunk. Its tokens are the patches, and its logits the merged rows."""

    def __init__(self, tower: Tower, library: KernelLibrary, pool: ThreadPool) -> None:
        self._tower = tower
        self.store = PanelStore(library, pool, bits=16)
        self._library = library
        self._pool = pool
        self._state = SharedState(
            library,
            CacheLayout([], lambda _: 0),
            SlotTable(1, 1, 1),
            pages=0,
            vocab_size=1,
            threads=pool.size,
            kv_bits=16,
        )

    def encode(self, tiles: list[Tile], is_wanted: Callable[[], bool]) -> Embeddings:
        """An image's tiles have one size, so they share their buffers and their timings."""
        tower, state, workspace, results = self._tower, self._state, Workspace(), []
        task_seconds: dict[tuple[int, int], float] = {}
        for patches in map(tower.patching.cut, tiles):
            count = len(patches.values)
            merged = count // tower.patching.merged**2
            state.stage(ForwardBatch([Chunk(0, 0, count, merged, True)], Bucket(count)))
            state.stage_media(patches.media_inputs)
            with Pieces(DEVICE_LOCKS["cpu"], is_wanted) as pieces:
                emit = partial(self._run, pieces, task_seconds)
                context = KernelContext(KERNELS, self._library, state, count, emit)
                context.workspace = workspace
                context.logit_rows = RowSet(merged, state.logit_count_address)
                results.append(tower.forward(context, patches))
        return np.concatenate(results)

    def _run(self, pieces: Pieces, task_seconds: dict[tuple[int, int], float], call: Call) -> None:
        """One call on a large image can take seconds, so it runs as ranges of its tasks."""
        whole = self._library.structs.Call(call.kernel, ctypes.addressof(call.arguments))
        tasks = self._library.functions.tasks_of(ctypes.byref(whole))
        kind, fewest, first = (call.kernel, tasks), _FEWEST_TASKS_A_THREAD * self._pool.size, 0
        while first < tasks:
            pieces.go_on()
            fitting = int(SHORTEST_SECONDS / task_seconds.get(kind, math.inf))
            count = min(max(fitting // fewest, 1) * fewest, tasks - first)
            part = self._library.call("task_range", call=whole, first=first, count=count)
            started = time.perf_counter()
            self._pool.run(CallList([part]))
            task_seconds[kind] = (time.perf_counter() - started) / count
            first += count


@KERNELS.implements(images.place_images)
def _place_images(context: KernelContext, hidden: Buffer, part: int) -> Buffer:
    hidden = context.as_floats(hidden)
    context.call(
        "place_images",
        step=context.step,
        output=hidden,
        first_column=part * hidden.width,
        adds_to_output=part > 0,
    )
    return hidden


@KERNELS.implements(images.from_host)
def _from_host(context: KernelContext, values: Floats) -> Buffer:
    values = np.ascontiguousarray(values)
    return context.as_operands(context.view(values, context.token_rows))


@KERNELS.implements(images.to_host)
def _to_host(context: KernelContext, x: Buffer) -> Floats:
    values = np.empty((x.rows.capacity, x.width), np.float32)
    context.call("copy", input=x, output=context.view(values, x.rows), scale=1)
    return values


@KERNELS.implements(images.blend_rows)
def _blend_rows(
    context: KernelContext, table: Vector, indices: Positions, weights: Floats
) -> Buffer:
    indices = np.ascontiguousarray(indices, np.int32)
    weights = np.ascontiguousarray(weights, np.float32)
    if indices.max() >= len(table.data) // table.shape[-1]:
        raise IndexError("a patch lies outside of the table of positions")
    output = context.floats(table.shape[-1], context.token_rows)
    context.call(
        "blend_rows",
        table=table.data.ctypes.data,
        indices=indices.ctypes.data,
        weights=weights.ctypes.data,
        taps=indices.shape[1],
        output=output,
    )
    return output


@KERNELS.implements(images.merge_rows)
def _merge_rows(context: KernelContext, x: Buffer, count: int, averages: bool) -> Buffer:
    output = context.floats(x.width if averages else count * x.width, context.logit_rows)
    context.call("merge_rows", input=x, output=output, count=count, averages=averages)
    return output


@KERNELS.implements(images.clamp)
def _clamp(context: KernelContext, x: Buffer, lowest: Vector, highest: Vector) -> Buffer:
    output = (context.floats if x.is_floats else context.operands)(x.width, x.rows)
    limits = {"lowest": lowest.data.item(), "highest": highest.data.item()}
    context.call("clamp", input=x, output=output, **limits)
    return output


@KERNELS.implements(images.standardize)
def _standardize(context: KernelContext, x: Buffer, means: Vector, scales: Vector) -> Buffer:
    output = context.floats(x.width, x.rows)
    vectors = {"means": means.data.ctypes.data, "scales": scales.data.ctypes.data}
    context.call("standardize", input=x, output=output, **vectors)
    return output
