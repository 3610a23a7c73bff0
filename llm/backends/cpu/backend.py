"""Runs the decoder on the C kernels: one call an op, or one call a captured graph."""

from itertools import pairwise

from llm.backends.cpu.abi import Op
from llm.backends.cpu.library import Kernels, ThreadPool, shared_pool
from llm.backends.cpu.ops import KernelOps
from llm.backends.cpu.packing import PanelStore
from llm.backends.cpu.sampler import Sampler
from llm.backends.cpu.state import SharedState, layer_block_bytes
from llm.backends.cpu.workspace import Workspace
from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError
from llm.models.decoder import forward
from llm.models.spec import ModelSpec
from llm.models.weights import WeightReader
from llm.runner.backend import GraphKind, Padding
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import Floats, SampleRequest, SlotTable
from llm.weights.checkpoint import Checkpoint

# A quantized matmul takes this share of the time of one in bf16. Attention is always in bf16.
_INT8_COST = 0.65


class CpuGraph:
    """A recorded list of ops, and the buffers that they point into."""

    def __init__(
        self, ops: list[Op], workspace: Workspace, team: ThreadPool, state: SharedState
    ) -> None:
        self.nbytes = workspace.nbytes
        for op, following in pairwise(op for op in ops if op.matrix):
            op.next_matrix = None if following.routing else following.matrix
        self._ops = (Op * len(ops))(*ops)
        self._workspace = workspace
        self._team = team
        self._state = state

    def replay(self, part: ForwardBatch) -> Floats:
        self._state.stage(part.chunks)
        self._team.run(self._ops, len(self._ops))
        return self._state.logits


class CpuBackend:
    graphs: GraphKind = "separate"
    padding: Padding = "none"
    compiles_shapes = runs_ahead = False
    is_batch_invariant = True
    turn = DEVICE_LOCKS["cpu"]

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        kernels: Kernels,
        threads: int,
        bits: int = 16,
    ) -> None:
        widest = kernels.layout.max_head_dim
        if spec.head_dim > widest or any(
            n % 2 for n in (spec.hidden, spec.head_dim, *spec.mlp_widths)
        ):
            raise LoadError(
                f"the cpu back end needs even widths and heads of at most {widest}; "
                "use --backend torch"
            )
        self.description = f"cpu, {kernels.name} kernels, {bits}-bit weights, threads: {threads}"
        self.block_bytes = len(spec.layers) * layer_block_bytes(spec, kernels.layout)
        self.attention_break_even = spec.attention_break_even * (_INT8_COST if bits < 16 else 1)
        self._spec = spec
        self._kernels = kernels
        self._team = shared_pool(kernels, threads)
        self._weights = WeightReader(checkpoint, spec, PanelStore(kernels, self._team, bits)).read()

    def allocate(self, rows: SlotTable, blocks: int) -> None:
        self._state = SharedState(self._spec, self._kernels.layout, rows, blocks, self._team.size)
        self._sampler = Sampler(self._kernels, self._team, self._state)

    def run_eager(self, part: ForwardBatch) -> Floats:
        self._state.stage(part.chunks)
        ops = KernelOps(self._kernels, self._state, self._state.step.token_count, self._team.run)
        return forward(ops, self._spec, self._weights)

    def capture(self, bucket: Bucket) -> CpuGraph:
        recorded: list[Op] = []
        ops = KernelOps(self._kernels, self._state, bucket.tokens, recorded.append)
        forward(ops, self._spec, self._weights)
        return CpuGraph(recorded, ops.workspace, self._team, self._state)

    def wait(self) -> None:
        pass

    def fetch(self, logits: Floats, indices: list[int]) -> None:
        pass

    def view(self, logits: Floats, index: int) -> Floats:
        row: Floats = logits[index]
        return row

    def sample(self, logits: Floats, picks: list[SampleRequest]) -> list[int]:
        return self._sampler.sample(picks)
