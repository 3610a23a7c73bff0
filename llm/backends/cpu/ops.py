"""The decoder's ops as C kernels. Each is handed to `emit`, which runs it or records it."""

from collections.abc import Callable
from ctypes import addressof

from llm.backends.cpu.abi import Op
from llm.backends.cpu.library import Kernels
from llm.backends.cpu.memory import round_up
from llm.backends.cpu.packing import PackedMatrix
from llm.backends.cpu.routing import Routing
from llm.backends.cpu.state import SharedState
from llm.backends.cpu.workspace import Buffer, RowSet, Workspace
from llm.models.spec import Activation
from llm.models.weights import Experts
from llm.step import Floats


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
        self._token_rows = RowSet(state.token_count_address, tokens)
        self._logit_rows = RowSet(state.logit_count_address, min(tokens, state.rows.max_logits))

    def embed(self, table: PackedMatrix, scale: float) -> Buffer:
        output = self._floats(table.inputs, self._token_rows)
        return self._op("embed", output, output, matrix=table.address, scale=scale)

    def rms_norm(self, hidden: Buffer, weight: Floats, epsilon: float) -> Buffer:
        output = self._operands(hidden.width, hidden.rows)
        return self._op("rms_norm", hidden, output, norm=weight.ctypes.data, scale=epsilon)

    def linear(self, inputs: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._matmul("linear", inputs, matrix, self._floats(matrix.outputs, inputs.rows))

    def gated(self, inputs: Buffer, gate_up: PackedMatrix, activation: Activation) -> Buffer:
        output = self._operands(gate_up.outputs, inputs.rows)
        return self._matmul(f"gated_{activation}", inputs, gate_up, output)

    def add_linear(
        self, hidden: Buffer, inputs: Buffer, matrix: PackedMatrix, scale: float
    ) -> Buffer:
        return self._matmul("add_linear", inputs, matrix, hidden, scale)

    def add_rms_norm(
        self, hidden: Buffer, inputs: Buffer, weight: Floats, epsilon: float
    ) -> Buffer:
        return self._op("add_rms_norm", inputs, hidden, norm=weight.ctypes.data, scale=epsilon)

    def add_experts(
        self, hidden: Buffer, inputs: Buffer, experts: Experts[PackedMatrix], scale: float
    ) -> Buffer:
        routing = self.workspace.routing = self.workspace.routing or Routing(
            experts.spec, self._token_rows.capacity, self._layout.tile_rows
        )
        scores = self.linear(inputs, experts.router)
        self._op("pick", scores, scores, routing=routing.address)
        self._op("place", scores, scores, routing=routing.address)
        expert_rows = RowSet(inputs.rows.count_address, routing.capacity, routing.address)
        x = self._op("spread", inputs, self._operands(inputs.width, expert_rows))
        x = self.gated(x, experts.stack.gate_up, self._state.spec.activation)
        x = self.linear(x, experts.stack.down)
        return self._op("add_routed", x, hidden, routing=routing.address, scale=scale)

    def attention(self, qkv: Buffer, layer: int, head_norms: Floats | None) -> Buffer:
        state, spec = self._state, self._state.spec
        cache = {"memory": state.caches[layer].ctypes.data, "heads": addressof(state.heads[layer])}
        norms = None if head_norms is None else head_norms.ctypes.data
        self._op("rope_cache", qkv, qkv, norm=norms, scale=spec.norm_epsilon, **cache)
        output = self._operands(spec.query_width, qkv.rows)
        return self._op("attention", qkv, output, scale=spec.attention_scale, **cache)

    def logit_rows(self, hidden: Buffer) -> Buffer:
        return self._op("logit_rows", hidden, self._floats(hidden.width, self._logit_rows))

    def logits(self, inputs: Buffer, head: PackedMatrix, scale: float) -> Floats:
        logits = self._state.logits
        shared = Buffer([logits.ctypes.data], head.outputs, inputs.rows)
        self._matmul("linear", inputs, head, shared, scale)
        return logits

    def _floats(self, width: int, rows: RowSet) -> Buffer:
        size = rows.capacity * round_up(width, self._layout.panel) * 4
        return self.workspace.buffer(size, width, rows)

    def _operands(self, width: int, rows: RowSet) -> Buffer:
        layout = self._layout
        count = round_up(rows.capacity, layout.tile_rows) * round_up(width, layout.strip)
        return self.workspace.buffer(count * layout.operand_bytes, width, rows)

    def _operand_groups(self, width: int, rows: RowSet) -> Buffer:
        layout = self._layout
        count = round_up(rows.capacity, layout.tile_rows) * round_up(width, layout.group)
        size = count // layout.group * layout.operand_group_bytes
        return self.workspace.buffer(size, width, rows)

    def _matmul(
        self, kernel: str, inputs: Buffer, matrix: PackedMatrix, output: Buffer, scale: float = 1
    ) -> Buffer:
        if matrix.bits < 16:
            quantized = self._operand_groups(inputs.width, inputs.rows)
            inputs = self._op("quantize", inputs, quantized, matrix=matrix.address)
        return self._op(kernel, inputs, output, matrix=matrix.address, scale=scale)

    def _op(self, kernel: str, inputs: Buffer, output: Buffer, **fields: float | None) -> Buffer:
        self._emit(
            Op(
                kernel=self._kernels.address(kernel),
                step=addressof(self._state.step),
                rows=output.rows.count_address,
                input=inputs.address,
                output=output.address,
                input_width=inputs.width,
                output_width=output.width,
                **{"routing": output.rows.routing, **fields},
            )
        )
        return output
