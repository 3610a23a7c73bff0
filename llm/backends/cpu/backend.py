"""Runs a model on the C kernels: one call for each kernel, or one for a whole captured graph."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

from llm.backends.cpu.adapters import AdapterPacker
from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.library import Call, CallList, KernelLibrary
from llm.backends.cpu.ops import KERNELS
from llm.backends.cpu.packing import PanelStore
from llm.backends.cpu.sampler import Sampler
from llm.backends.cpu.state import SharedState, kv_bytes
from llm.backends.cpu.thread_pool import ThreadPool, shared_pool
from llm.backends.cpu.tower import CpuTowerRunner
from llm.backends.cpu.workspace import Workspace
from llm.backends.rounding import warn_if_wider
from llm.cache.layout import CacheLayout
from llm.cache.specs import KvState
from llm.device_lock import DEVICE_LOCKS
from llm.errors import LoadError
from llm.layers.block import declared
from llm.layers.mla import LatentAttention
from llm.layers.network import Network
from llm.layers.tower import Tower
from llm.ops.encoder_attention import EncoderAttentionSpec
from llm.ops.scan import ScanSpec
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphSupport
from llm.step import AdapterWeights, Floats, SamplePlan, SlotTable, StepResult
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.updates import Update, adaptable
from llm.weights.reader import read_weights
from llm.weights.specs import Matrix

# A quantized matmul takes this share of the time of one in bf16.
_INT8_COST = 0.65


def refuse_unfit_shapes(decoder: Network | Tower, library: KernelLibrary) -> None:
    caches, scans = declared(KvState, decoder), declared(ScanSpec, decoder)
    depths = [matrix.inputs for matrix in declared(Matrix, decoder)]
    depths += [each.key_dim for each in caches] + [each.key_dim for each in scans]
    head_dims = [max(each.key_dim, each.value_dim) for each in caches]
    # Part of an MLA query is never cached, but `head_linear` holds it in a buffer of this size too.
    head_dims += [each.key_up.inputs for each in declared(LatentAttention, decoder)]
    widest_head = max(head_dims, default=0)
    widest_scan = max((max(each.key_dim, each.value_dim) for each in scans), default=0)
    layout = library.layout
    is_too_wide = widest_head > layout.max_head_dim or widest_scan > layout.max_scan_dim
    encoder_dims = [each.head_dim for each in declared(EncoderAttentionSpec, decoder)]
    if any(dim % 2 or dim > layout.max_encoder_head_dim for dim in encoder_dims):
        raise LoadError(
            "the cpu back end needs an encoder's heads to have an even width of at most "
            f"{layout.max_encoder_head_dim}; use --backend torch"
        )
    if is_too_wide or any(depth % 2 for depth in depths):
        raise LoadError(
            f"the cpu back end needs even widths, attention heads of at most {layout.max_head_dim} "
            f"and recurrent heads of at most {layout.max_scan_dim}; use --backend torch"
        )


class CpuGraph:
    """A recorded list of kernel calls, and the buffers that they point into."""

    def __init__(
        self, calls: list[Call], workspace: Workspace, pool: ThreadPool, state: SharedState
    ) -> None:
        self.nbytes = workspace.nbytes
        matmuls = [call.arguments for call in calls if hasattr(call.arguments, "next_matrix")]
        for matmul, following in pairwise(matmuls):
            # Which experts a matmul reads is not known before the router has run.
            matmul.next_matrix = None if following.input.blocks else following.matrix
        self._calls = CallList(calls)
        self._workspace = workspace
        self._pool = pool
        self._state = state

    def replay(self, batch: ForwardBatch) -> Floats:
        self._state.stage(batch)
        self._pool.run(self._calls, self._state.step)
        return self._state.logits


class CpuBackend:
    kernels = KERNELS
    graphs = GraphSupport(kind="separate")
    runs_ahead = False
    stops_early = is_batch_invariant = swaps_adapters = True
    lock = DEVICE_LOCKS["cpu"]

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Network,
        library: KernelLibrary,
        threads: int,
        bits: int = 16,
        kv_bits: int = 16,
    ) -> None:
        self.cache_layout = CacheLayout(decoder.states, partial(kv_bytes, library, kv_bits))
        self.short_limit = decoder.short_limit
        self.instruction_set = library.name
        self._decoder = decoder
        self._library = library
        self._kv_bits = kv_bits
        self._pool = shared_pool(library, threads)
        store = PanelStore(library, self._pool, bits)
        read_weights(decoder.weights, checkpoint, store)
        kept = [coding.format for coding, _ in store.coded_bytes.most_common()]
        warn_if_wider(kept, bits)
        names = ", ".join(dict.fromkeys(each.name for each in kept)) or f"{bits}-bit"
        self.description = f"cpu, {library.name} kernels, {names} weights, threads: {threads}"
        has_integers = not kept[0].has_floats if kept else bits < 16
        cost = _INT8_COST if has_integers else 1
        self.attention_break_even = decoder.attention_break_even * cost

    def load_adapters(self, adapters: Sequence[Iterable[Update]]) -> list[AdapterWeights]:
        packer = AdapterPacker(adaptable(self._decoder.weights), self._library, self._pool)
        return list(map(packer.pack, adapters))

    def allocate(self, slots: SlotTable, pages: int) -> None:
        self._state = SharedState(
            self._library,
            self.cache_layout,
            slots,
            pages=pages,
            vocab_size=self._decoder.output_width,
            threads=self._pool.size,
            kv_bits=self._kv_bits,
            has_ranks=self._decoder.rank.count > 1,
        )
        self._pool.interleave(self._state.cache)
        self.cache_memory = self._state.cache.data
        self._sampler = Sampler(self._library, self._pool, self._state.logits, slots)

    def run_eager(self, batch: ForwardBatch) -> Floats:
        state = self._state
        state.stage(batch)
        self._forward(
            state.step.token_count, lambda call: self._pool.run(CallList([call]), state.step)
        )
        return state.logits

    def capture(self, bucket: Bucket) -> CpuGraph:
        calls: list[Call] = []
        workspace = self._forward(bucket.tokens, calls.append)
        return CpuGraph(calls, workspace, self._pool, self._state)

    def wait(self) -> None:
        pass

    def prepare_sampling(self, graph_budget: float) -> int:
        return 0

    def view(self, logits: Floats, index: int) -> Floats:
        row: Floats = logits[index]
        return row

    def sample(self, logits: Floats, plan: SamplePlan) -> Callable[[], StepResult]:
        result = self._sampler.sample(plan)
        return lambda: result

    def add_tower(self, tower: Tower) -> CpuTowerRunner:
        refuse_unfit_shapes(tower, self._library)
        self._decoder = tower.feeding(self._decoder)
        return CpuTowerRunner(tower, self._library, self._pool)

    def _forward(self, tokens: int, emit: Callable[[Call], None]) -> Workspace:
        context = KernelContext(KERNELS, self._library, self._state, tokens, emit)
        self._decoder.forward(context)
        return context.workspace
