"""The forward context of the `cpu` back end: it makes buffers, and emits kernel calls."""

from collections.abc import Callable
from typing import Any

from llm.backends.cpu.library import Call, KernelLibrary
from llm.backends.cpu.memory import round_up
from llm.backends.cpu.state import SharedState
from llm.backends.cpu.workspace import Allocation, Buffer, RowSet, Workspace
from llm.ops.table import ForwardContext, OpTable
from llm.step import Floats

# Rows that are a multiple of this far apart compete for the same few sets of the CPU's caches.
_ALIASING_FLOATS = 256


class KernelContext(ForwardContext):
    """Its buffers hold up to `tokens` rows. `emit` runs a call at once, or records it."""

    def __init__(
        self,
        kernels: OpTable,
        library: KernelLibrary,
        state: SharedState,
        tokens: int,
        emit: Callable[[Call], None],
    ) -> None:
        super().__init__(kernels)
        self.structs = library.structs
        self.layout = library.layout
        self.state = state
        self.step = state.step_address
        self.workspace = Workspace()
        self.token_rows = RowSet(tokens, state.token_count_address)
        self.logit_rows = RowSet(min(tokens, state.slots.max_logits), state.logit_count_address)
        self.adapter_rows: dict[RowSet, Any] = {}  # See lora.py.
        self.shrunk: Allocation | None = None
        self._library = library
        self._emit = emit

    def call(self, kernel: str, /, **arguments: Any) -> None:
        structs = {
            name: each.struct for name, each in arguments.items() if isinstance(each, Buffer)
        }
        self._emit(self._library.call(kernel, **arguments | structs))

    def floats(self, width: int, rows: RowSet) -> Buffer:
        stride = round_up(width, self.layout.panel)
        if stride % _ALIASING_FLOATS == 0:
            stride += self.layout.panel
        return self._buffer(rows.capacity * stride * 4, width, stride, rows)

    def operands(self, width: int, rows: RowSet) -> Buffer:
        """A buffer in the tiles that a bf16 matmul reads."""
        layout = self.layout
        depth = round_up(width, layout.strip) + layout.depth_padding
        count = round_up(rows.capacity, layout.tile_rows) * depth
        return self._buffer(count * layout.operand_bytes, width, 0, rows)

    def quantized(self, width: int, rows: RowSet) -> Buffer:
        """A buffer in the segments that a quantized matmul reads."""
        layout = self.layout
        segments = round_up(rows.capacity, layout.tile_rows) * -(-width // layout.segment)
        return self._buffer(segments * layout.segment_bytes, width, 0, rows)

    def coded(self, width: int, rows: RowSet) -> Buffer:
        """A buffer in the units that a matmul by a file's integer codes reads."""
        layout = self.layout
        units = round_up(rows.capacity, layout.tile_rows) * width // layout.unit
        return self._buffer(units * layout.unit_bytes, width, 0, rows)

    def view(self, array: Floats, rows: RowSet) -> Buffer:
        """A buffer over an array whose rows are padded to whole panels."""
        struct = self._struct(array.ctypes.data, array.shape[1], array.strides[0] // 4, rows)
        return Buffer(struct, rows, allocation=None)

    def as_floats(self, x: Buffer) -> Buffer:
        return x if x.is_floats else self._copied(x, self.floats(x.width, x.rows))

    def as_operands(self, x: Buffer) -> Buffer:
        return self._copied(x, self.operands(x.width, x.rows)) if x.is_floats else x

    def _copied(self, x: Buffer, output: Buffer) -> Buffer:
        self.call("copy", input=x, output=output, scale=1)
        return output

    def _buffer(self, size: int, width: int, stride: int, rows: RowSet) -> Buffer:
        allocation = self.workspace.allocate(size)
        return Buffer(self._struct(allocation.address, width, stride, rows), rows, allocation)

    def _struct(self, data: int, width: int, stride: int, rows: RowSet) -> Any:
        return self.structs.Activation(
            data=data,
            count=rows.count_address,
            blocks=rows.blocks_address,
            width=width,
            stride=stride,
        )
