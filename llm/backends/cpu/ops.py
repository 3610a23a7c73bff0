"""The decoder's ops as C kernels. Each is handed to `emit`, which runs it or records it."""

from collections.abc import Callable
from ctypes import addressof

from llm.backends.cpu.abi import Op
from llm.backends.cpu.library import Kernels
from llm.backends.cpu.memory import round_up
from llm.backends.cpu.packing import Floats, PackedMatrix
from llm.backends.cpu.state import SharedState
from llm.backends.cpu.workspace import Buffer, Workspace


class KernelOps:
    """Buffers hold up to `tokens` rows: as floats, or as operands if a matmul reads them."""

    def __init__(
        self, kernels: Kernels, state: SharedState, tokens: int, emit: Callable[[Op], None]
    ) -> None:
        self.workspace = Workspace()
        self._kernels = kernels
        self._layout = kernels.layout
        self._state = state
        self._emit = emit
        self._capacity = {
            state.token_count_address: tokens,
            state.sampled_count_address: min(tokens, state.rows.count),
        }

    def embed(self, table: PackedMatrix, scale: float) -> Buffer:
        output = self._floats(table.inputs, self._state.token_count_address)
        return self._op("embed", output, output, weights=table.panels.ctypes.data, scale=scale)

    def rms_norm(self, hidden: Buffer, weight: Floats, epsilon: float) -> Buffer:
        output = self._operands(hidden.width, hidden.rows)
        return self._op("rms_norm", hidden, output, weights=weight.ctypes.data, scale=epsilon)

    def linear(self, inputs: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._matmul("linear", inputs, matrix, self._floats(matrix.outputs, inputs.rows))

    def swiglu(self, inputs: Buffer, gate_up: PackedMatrix) -> Buffer:
        return self._matmul("swiglu", inputs, gate_up, self._operands(gate_up.outputs, inputs.rows))

    def add_linear(
        self, hidden: Buffer, inputs: Buffer, matrix: PackedMatrix, scale: float
    ) -> Buffer:
        return self._matmul("add_linear", inputs, matrix, hidden, scale)

    def attention(self, qkv: Buffer, layer: int, scale: float) -> Buffer:
        heads = self._state.heads
        cache = {"weights": self._state.caches[layer].ctypes.data, "heads": addressof(heads)}
        self._op("rope_cache", qkv, qkv, **cache)
        output = self._operands(heads.heads * heads.head_dim, qkv.rows)
        return self._op("attention", qkv, output, scale=scale, **cache)

    def sampled_rows(self, hidden: Buffer) -> Buffer:
        output = self._floats(hidden.width, self._state.sampled_count_address)
        return self._op("sampled_rows", hidden, output)

    def logits(self, inputs: Buffer, head: PackedMatrix, scale: float) -> Floats:
        logits = self._state.logits
        shared = Buffer([logits.ctypes.data], head.outputs, inputs.rows)
        self._matmul("linear", inputs, head, shared, scale)
        return logits

    def _floats(self, width: int, rows: int) -> Buffer:
        size = self._capacity[rows] * round_up(width, self._layout.panel) * 4
        return self.workspace.buffer(size, width, rows)

    def _operands(self, width: int, rows: int) -> Buffer:
        layout = self._layout
        count = round_up(self._capacity[rows], layout.tile_rows) * round_up(width, layout.strip)
        return self.workspace.buffer(count * layout.operand_bytes, width, rows)

    def _matmul(
        self, kernel: str, inputs: Buffer, matrix: PackedMatrix, output: Buffer, scale: float = 1
    ) -> Buffer:
        bias = None if matrix.bias is None else matrix.bias.ctypes.data
        weights = matrix.panels.ctypes.data
        return self._op(kernel, inputs, output, weights=weights, bias=bias, scale=scale)

    def _op(self, kernel: str, inputs: Buffer, output: Buffer, **fields: float | None) -> Buffer:
        self._emit(
            Op(
                kernel=self._kernels.address(kernel),
                step=addressof(self._state.step),
                rows=output.rows,
                input=inputs.address,
                output=output.address,
                input_width=inputs.width,
                output_width=output.width,
                **fields,
            )
        )
        return output
