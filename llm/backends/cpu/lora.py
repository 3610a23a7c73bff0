"""The kernel calls that prepare a matmul for its rows' adapters; see kernels/lora.h."""

from typing import Any, NamedTuple

from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.workspace import Allocation, Buffer, RowSet
from llm.weights.lora.config import MAX_RANK

# A fused matrix has up to three parts. The rest keeps rows from competing for the same cache sets.
_SHRUNK_STRIDE = 3 * MAX_RANK + 32
_POINTER_BYTES = 8


class _AdapterRows(NamedTuple):
    struct: Any
    allocations: list[Allocation]


def shrink(context: KernelContext, x: Buffer, matrix_index: int) -> Any:
    """Multiplies each row by its adapter's A. Returns the `Adaptation` for the matmul."""
    if x.rows not in context.adapter_rows:
        context.adapter_rows[x.rows] = _sort_by_adapter(context, x.rows)
    rows = context.adapter_rows[x.rows].struct
    if not context.shrunk:
        size = context.token_rows.capacity * _SHRUNK_STRIDE * context.layout.operand_bytes
        context.shrunk = context.workspace.allocate(size)
    adaptation = context.structs.Adaptation(
        adapters=rows.adapters,
        shrunk=context.shrunk.address,
        stride=_SHRUNK_STRIDE,
        matrix=matrix_index,
    )
    threads = context.state.step.threads
    context.call("shrink", input=x, rows=rows, adaptation=adaptation, threads=threads)
    return adaptation


def _sort_by_adapter(context: KernelContext, rows: RowSet) -> _AdapterRows:
    sizes = {
        "adapters": _POINTER_BYTES * rows.capacity,
        "sorted": 4 * rows.capacity,
        "block_starts": 4 * (rows.capacity + 1),
        "block_count": 4,
    }
    allocations = {name: context.workspace.allocate(size) for name, size in sizes.items()}
    struct = context.structs.AdapterRows(**{name: a.address for name, a in allocations.items()})
    context.call(
        "sort_by_adapter",
        step=context.step,
        slot_adapters=context.state.slots.adapters.ctypes.data,
        rows=struct,
        has_only_logit_rows=rows == context.logit_rows,
    )
    return _AdapterRows(struct, list(allocations.values()))
