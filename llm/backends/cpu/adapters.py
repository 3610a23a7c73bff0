"""Packs adapters into the layouts of kernels/lora.h. An adapter's handle is its address."""

from collections.abc import Iterable
from ctypes import addressof

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm.backends.cpu import memory
from llm.backends.cpu.library import KernelLibrary
from llm.backends.cpu.memory import CACHE_LINE, round_up
from llm.backends.cpu.packing import PackedMatrix
from llm.backends.cpu.thread_pool import ThreadPool
from llm.step import AdapterWeights
from llm.weights.lora.updates import Update
from llm.weights.specs import Matrix


class AdapterPacker:
    """Numbers the matrices, after which every forward pass looks for its rows' adapters.

    The calls in a graph do not depend on which adapters exist, so they can come and go.
    """

    def __init__(self, matrices: list[Matrix], library: KernelLibrary, pool: ThreadPool) -> None:
        self._library = library
        self._pool = pool
        pieces = [piece for matrix in matrices for piece in _pieces(matrix)]
        self._count = len(pieces)
        for index, piece in enumerate(pieces):
            piece.adapter_index = index

    def pack(self, updates: Iterable[Update]) -> AdapterWeights:
        table = (self._library.structs.LowRank * self._count)()
        arrays = []
        for update in updates:
            for piece, own in _by_piece(update):
                entry = table[piece.adapter_index]
                entry.rank, entry.band, fields = _packed(own, piece, self._library.layout.panel)
                arrays += [(entry, field, values) for field, values in fields.items()]
        # In one block, so that it lies in huge pages and goes back to the system as a whole.
        sizes = [round_up(values.nbytes, CACHE_LINE) for _, _, values in arrays]
        block = memory.reserve(sum(sizes))
        self._pool.interleave(block)
        for (entry, field, values), end, size in zip(arrays, np.cumsum(sizes), sizes, strict=True):
            place = block[end - size :][: values.nbytes]
            place[:] = values.contiguous().flatten().view(torch.uint8).numpy()
            setattr(entry, field, place.ctypes.data)
        return AdapterWeights(handle=addressof(table), nbytes=sum(sizes), memory=(table, block))


def _pieces(matrix: Matrix) -> tuple[PackedMatrix, ...]:
    return matrix.data if isinstance(matrix.data, tuple) else (matrix.data,)


def _by_piece(update: Update) -> Iterable[tuple[PackedMatrix, Update]]:
    """Each piece's outputs, with only the ranks that reach them."""
    first = 0
    for piece in _pieces(update.matrix):
        rows = slice(first, first + piece.outputs * (2 if piece.is_gated else 1))
        first = rows.stop
        gains = None if update.gains is None else update.gains[rows]
        used = update.up[rows].any(dim=0)
        used[0] |= gains is not None and not used.any()  # Gains apply only where there is a rank.
        if used.any():
            yield (
                piece,
                update._replace(down=update.down[used], up=update.up[rows, used], gains=gains),
            )


def _packed(update: Update, piece: PackedMatrix, panel: int) -> tuple[int, int, dict[str, Tensor]]:
    """Returns a `LowRank`'s rank, its band, and the arrays that its other fields point to."""
    lanes, padding = panel // 2, -len(update.down) % (panel // 2)
    down = functional.pad(update.down, (0, 0, 0, padding)).bfloat16()
    up = _in_panel_order(functional.pad(update.up, (0, padding)), piece).bfloat16()
    halves = up.view(-1, lanes, len(down))
    starts, band = _bands(halves)
    columns = starts[:, None, None] + torch.arange(band)
    banded = halves.gather(2, columns.expand(-1, lanes, -1))
    arrays = {
        "down": _in_pairs(down, lanes),
        "up": _in_pairs(banded.flatten(0, 1), panel),
        "band_starts": starts.int(),
    }
    if update.gains is not None:
        arrays["gains"] = _in_panel_order(update.gains[:, None], piece)
    return len(down), band, arrays


def _in_panel_order(rows: Tensor, piece: PackedMatrix) -> Tensor:
    order = torch.from_numpy(piece.in_panel_order(np.arange(1, len(rows) + 1)))
    return functional.pad(rows, (0, 0, 1, 0))[order]  # Row 0 pads the last panel.


def _bands(halves: Tensor) -> tuple[Tensor, int]:
    """For each half of a panel, where its nonzero columns start; and the width that holds any's."""
    is_used = halves.any(dim=1).view(len(halves), -1, 2).any(dim=2)  # [half, pair]
    pairs = torch.arange(count := is_used.shape[1])
    firsts = torch.where(is_used, pairs, count).amin(dim=1)
    ends = torch.where(is_used, pairs + 1, 0).amax(dim=1)
    width = max(1, int((ends - firsts).max()))
    return 2 * firsts.clamp(max=count - width), 2 * width


def _in_pairs(rows: Tensor, together: int) -> Tensor:
    """[row, column] as [row / together, column / 2, together, 2]."""
    return rows.reshape(-1, together, rows.shape[1] // 2, 2).transpose(1, 2)
