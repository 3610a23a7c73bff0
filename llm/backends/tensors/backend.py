"""The base of the back ends written in torch: the cache and sampling, on any device."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, distributed

from llm.backends.device import Device, Recording
from llm.backends.tensors.adapters import join_adapters, with_adapters
from llm.backends.tensors.layout import TokenLayout
from llm.backends.tensors.sampler import Sampler, StepLogits
from llm.backends.tensors.weights import TensorStore
from llm.cache.layout import CacheLayout, Placement
from llm.cache.specs import KvState, State
from llm.device_lock import DEVICE_LOCKS
from llm.layers.decoder import Decoder
from llm.ops.context import EagerContext, KvPages, StatePages, TokenInputs
from llm.ops.table import OpTable
from llm.runner.backend import Graph
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.runner.graphs.policy import GraphSupport
from llm.step import PAGE_TOKENS, AdapterWeights, Floats, SamplePlan, SlotTable, StepResult
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.updates import Update
from llm.weights.reader import read_weights

log = logging.getLogger(__name__)


def kv_bytes(dtype: torch.dtype, state: KvState) -> int:
    width = state.key_dim if state.values_in_keys else state.key_dim + state.value_dim
    return PAGE_TOKENS * state.kv_heads * width * dtype.itemsize


@dataclass(frozen=True)
class TensorGraph:
    """`stage` copies a batch's inputs to where the recording reads them."""

    recording: Recording
    stage: Callable[[ForwardBatch], None]
    logits: Tensor

    @property
    def nbytes(self) -> int:
        return self.recording.nbytes

    def replay(self, batch: ForwardBatch) -> StepLogits:
        self.stage(batch)
        self.recording.replay()
        return StepLogits(self.logits)


class TensorBackend:
    name: str
    kernels = OpTable(definitions="all")
    graphs = GraphSupport()
    runs_ahead = stops_early = is_batch_invariant = swaps_adapters = False
    short_limit: int | None = None

    def __init__(self, device: Device, states: list[State], dtype: torch.dtype) -> None:
        self.description = f"{self.name}, {str(dtype).removeprefix('torch.')}"
        self.lock = DEVICE_LOCKS[device.kind]
        self._device = device
        self._dtype = dtype
        self.cache_layout = CacheLayout(states, partial(kv_bytes, dtype))

    def load_adapters(self, adapters: Sequence[Iterable[Update]]) -> list[AdapterWeights]:
        self.kernels = with_adapters(self.kernels)
        return join_adapters(adapters, self._device, self._dtype)

    def allocate(self, slots: SlotTable, pages: int) -> None:
        self._slots = slots
        self._spare_page = pages  # Padding is written there.
        self._make_cache(pages + 1)
        self._sampler = self._make_sampler()

    def capture(self, bucket: Bucket) -> Graph[StepLogits]:
        raise NotImplementedError

    def wait(self) -> None:
        self._device.wait()

    def prepare_sampling(self, graph_budget: float) -> int:
        return 0

    def view(self, logits: StepLogits, index: int) -> Floats:
        return self._sampler.view(logits, index)

    def sample(self, logits: StepLogits, plan: SamplePlan) -> Callable[[], StepResult]:
        return self._sampler.start(logits, plan)

    @property
    def _output_width(self) -> int:
        return self._slots.vocab_size

    def _make_sampler(self) -> Sampler:
        is_static = self.graphs.compiles_shapes
        return Sampler(self._device, self._slots, self._output_width, has_static_shapes=is_static)

    def _make_cache(self, pages: int) -> None:
        """Allocates one tensor, and gives every state its views of it."""
        page_values = self.cache_layout.page_bytes // self._dtype.itemsize
        cache = self._device.zeros([pages, page_values], self._dtype)
        for state, placement in self.cache_layout.placements.items():
            if isinstance(state, KvState):
                state.data = _kv_pages(cache, state, placement)
            else:
                state.data = StatePages(
                    cache=cache.view(torch.float32),
                    placement=placement,
                    pieces=state.pieces,
                    piece_floats=state.piece_floats,
                )

    def _eager_context(self, batch: ForwardBatch) -> EagerContext:
        layout, upload = TokenLayout(self._slots, batch.chunks), self._device.upload
        inputs = TokenInputs(
            tokens=upload(layout.tokens).long(),
            positions=upload(layout.positions),
            is_long=upload(layout.is_long),
            logit_rows=upload(layout.logit_rows),
            adapters=upload(layout.adapters),
        )
        return EagerContext(
            self.kernels,
            inputs,
            chunks=batch.chunks,
            states=batch.states,
            page_tables=self._slots.page_tables,
            upload=upload,
            second_starts=self._slots.second_starts,
        )


class DecoderBackend(TensorBackend):
    """A back end that runs hotslot's own blocks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Decoder,
        device: Device,
        dtype: torch.dtype,
        store: TensorStore | None = None,
    ) -> None:
        super().__init__(device, decoder.states, dtype)
        self.attention_break_even = decoder.attention_break_even
        self.short_limit = decoder.short_limit
        self._decoder = decoder
        store = store or TensorStore(device, dtype)
        if decoder.embedding.data is None:  # Otherwise they were kept from an earlier load.
            read_weights(decoder.weights, checkpoint, store)
        if store.kept:
            self.description += f", {' and '.join(sorted(store.kept))} weights"
        if store.dequantized:
            formats = " and ".join(sorted(store.dequantized))
            self.description += f", weights dequantized from {formats}"
            log.warning(
                "The %s back end cannot keep these %s weights quantized: dequantized, they take "
                "%.1f MiB",
                self.name,
                formats,
                store.dequantized_bytes / 2**20,
            )

    @property
    def _output_width(self) -> int:
        return self._decoder.output_width

    def _record(self, run: Callable[[], None]) -> Recording:
        """Ranks must keep the same graphs, since a replay reduces more rows than an eager step.

        So all of them count a graph at its largest size, and fail if any does.
        """
        nbytes = math.inf
        try:
            recording = self._device.record(run)
            nbytes = recording.nbytes
        finally:
            nbytes = self._largest_of_ranks(nbytes)
        if math.isinf(nbytes):
            raise RuntimeError("another rank could not capture it")
        return recording._replace(nbytes=int(nbytes))

    def _largest_of_ranks(self, nbytes: float) -> float:
        if (rank := self._decoder.rank).count == 1:
            return nbytes
        with self.lock:
            largest = self._device.copy(torch.tensor([nbytes]), torch.float32)
            distributed.all_reduce(largest, distributed.ReduceOp.MAX, rank.group)
            return largest.cpu().item()


def _kv_pages(cache: Tensor, state: KvState, placement: Placement) -> KvPages:
    """In a page, a layer's keys for all 32 tokens come first, and then its values."""
    table, offset = placement.locate()

    def view(start: int, dim: int) -> Tensor:
        values = cache[:, start : start + PAGE_TOKENS * state.kv_heads * dim]
        return values.view(len(cache), PAGE_TOKENS, state.kv_heads, dim)

    start = offset // cache.dtype.itemsize
    keys = view(start, state.key_dim)
    if state.values_in_keys:
        return KvPages(keys, keys[..., -state.value_dim :], table)
    return KvPages(keys, view(start + keys[0].numel(), state.value_dim), table)
