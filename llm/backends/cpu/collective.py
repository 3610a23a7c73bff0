"""The kernel calls by which ranks exchange rows; see kernels/collective.c."""

from functools import cache
from typing import Any

import numpy as np

from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.memory import round_up
from llm.backends.cpu.workspace import Buffer
from llm.rank import REGION_BYTES, SLOT_BYTES, Rank, exchange_bytes
from llm.step import Tokens


def sum_rows(context: KernelContext, own: Buffer, rank: Rank, onto: Buffer | None) -> Buffer:
    output = onto or own
    arguments = {"own": own, "output": output, "adds_to_output": onto is not None}
    _exchange(context, "sum_offers", rank, own.width, arguments)
    return output


def gather_columns(
    context: KernelContext, own: Buffer, output: Buffer, rank: Rank, edges: tuple[int, ...]
) -> None:
    """`own` is a view of this rank's columns of `output`."""
    arguments = {"own": own, "output": output, "edges": _lasting(edges).ctypes.data}
    _exchange(context, "gather_offers", rank, int(np.diff(edges).max()), arguments)


def _exchange(
    context: KernelContext, finish: str, rank: Rank, widest: int, arguments: dict[str, Any]
) -> None:
    assert rank.exchange is not None, "a rank without the others cannot run"
    regions = np.frombuffer(rank.exchange, np.uint8, exchange_bytes(rank.count))
    stride = round_up(widest, context.layout.panel)
    slot_rows = SLOT_BYTES // (4 * stride)
    for first_row in range(0, arguments["own"].rows.capacity, slot_rows):
        for kernel in ("offer", "meet", finish):
            context.call(
                kernel,
                step=context.step,
                regions=regions.ctypes.data,
                region_bytes=REGION_BYTES,
                slot_bytes=SLOT_BYTES,
                rank=rank.index,
                ranks=rank.count,
                first_row=first_row,
                slot_rows=slot_rows,
                slot_stride=stride,
                **arguments,
            )


@cache
def _lasting(edges: tuple[int, ...]) -> Tokens:
    """Graphs keep its address."""
    return np.array(edges, np.int32)
