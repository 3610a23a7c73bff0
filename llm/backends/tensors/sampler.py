"""Samples on the device: one small copy brings a step's settings there, and one its tokens back."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, NewType

import numpy as np
import torch
from torch import Tensor

from llm.backends.device import Device, Recording
from llm.backends.tensors.sample_rows import Needs, RowPlanner, RowTable
from llm.device_lock import DEVICE_LOCKS
from llm.errors import first_line
from llm.ops import sampling as ops
from llm.ops.sampling import SampleRows, SlotHistory
from llm.ops.table import ForwardContext, OpTable
from llm.runner.graphs.buckets import BucketSizes
from llm.step import (
    DRAFTING_STEP_TOKENS,
    MAX_TOP_LOGPROBS,
    Floats,
    PenaltySettings,
    SamplePlan,
    SampleRequest,
    SlotTable,
    StepResult,
)

log = logging.getLogger(__name__)

StepLogits = NewType("StepLogits", Tensor)  # [row, token], in float32.


class _Graph(NamedTuple):
    """The ops for some needs and one padded count of rows, with the tensors that they use."""

    recording: Recording
    table: Tensor
    masks: Tensor
    output: Tensor


class Sampler:
    """Runs the ops' definitions, and skips those that no row of a step needs.

    `latest` holds each slot's newest token, for a batch that starts before the host has it.
    """

    kernels = OpTable(definitions="all")

    def __init__(
        self, device: Device, slots: SlotTable, vocab_size: int, has_static_shapes: bool
    ) -> None:
        self.latest = device.zeros([slots.count + 1], torch.int32)
        self._history = SlotHistory(
            counts=device.zeros([slots.count, vocab_size], torch.int32),
            biases=device.zeros([slots.count, vocab_size], torch.float32),
            latest=self.latest,
        )
        self._device = device
        self._lock = DEVICE_LOCKS[device.kind]
        self._slots = slots
        self._vocab_size = vocab_size
        self._most_listed = min(MAX_TOP_LOGPROBS, vocab_size)
        flags = dict.fromkeys(["penalties", "counts", "masks", "top_k", "top_p", "draws"], True)
        self._everything = Needs(**flags, top_count=self._most_listed)
        self._planner = RowPlanner(slots, vocab_size)
        self._context = ForwardContext(self.kernels)
        self._sizes = BucketSizes(1, slots.max_logits) if has_static_shapes else None
        self._graphs: dict[tuple[Needs, int], _Graph] = {}

    def compile_filters(self) -> None:
        """Only a bisection has enough ops to repay compiling. `prepare` then compiles each size."""
        kernels = OpTable(definitions="all")
        kernels.implements(ops.find_cut_off)(self._device.compile(ops.find_cut_off.definition))
        self._context = ForwardContext(kernels)

    def prepare(self, logits: Tensor, graph_budget: float) -> int:
        """For a back end whose steps all leave their logits there. Returns its graphs' bytes."""
        with self._device.holding("the sampling of a step"):
            self._warm_up(logits)
        return self._capture(logits, graph_budget) if graph_budget > 0 else 0

    def start(self, logits: Tensor, plan: SamplePlan) -> Callable[[], StepResult]:
        """Queues the plan. Calling the result waits for it, and for nothing later."""
        for slot, settings in plan.penalties.items():
            self._begin(slot, settings)
        read = self._start_reading(logits, plan.reads) if plan.reads else None
        count = len(plan.samples) + len(plan.scores)
        count += sum(len(draft.tokens) for draft in plan.drafts.values())
        if not count:
            if read:
                return lambda: StepResult(rows=list(read()[: len(plan.reads)].numpy()))
            return partial(_empty_after, self._device.download(self.latest))
        table = self._planner.rows_to_sample(plan, self._padded(count))
        graphs, size = self._graphs, table.size
        graph = graphs.get((table.needs, size)) or graphs.get((self._everything, size))
        if plan.edited:
            edited = np.zeros((table.size, self._vocab_size), np.float32)
            edited[: len(plan.edited)] = plan.edited
            output = self._run_eagerly(table, self._device.upload(edited), logits)
        elif graph and self._is_worth_replaying(table.needs):
            output = self._replay(graph, table)
        else:
            output = self._run_eagerly(table, logits, logits)

        def result() -> StepResult:
            sampled = self._planner.result(table, output().numpy())
            rows = list(read()[: len(plan.reads)].numpy()) if read else []
            return sampled._replace(rows=rows)

        return result

    def view(self, logits: Tensor, index: int) -> Floats:
        table = self._planner.rows_to_read([SampleRequest(index, 0)], 1)
        table.needs = Needs()
        return self._download_adjusted(logits, table)()[0].numpy()

    @property
    def _sizes_to_compile(self) -> list[int]:
        return self._sizes or []

    @property
    def _needs_to_record(self) -> list[Needs]:
        """A graph runs its definitions in full, so the commonest filter has one to itself."""
        return [self._everything, Needs(top_p=True, draws=True)]

    def _warm_up(self, logits: Tensor) -> None:
        """Runs every op on nothing but padding."""
        nothing = np.empty(0, np.int32)
        penalties = PenaltySettings(1, 0, 0, nothing, nothing, np.empty(0, np.float32), 0, [])
        with self._lock:
            self._device.launch()
            self._begin(0, penalties)
            self._begin(0, None)
            self._device.launch()
        for size in self._sizes_to_compile:
            with self._lock:
                self._warm_up_size(size, logits)

    def _warm_up_size(self, size: int, logits: Tensor) -> None:
        table = RowTable(size)
        edited = self._device.zeros([size, self._vocab_size], torch.float32)
        self._device.launch()
        for source, penalties, masks in product((logits, edited), (False, True), (False, True)):
            table.needs = Needs(penalties=penalties, counts=penalties, masks=masks)
            self._run_eagerly(table, source, logits)()
            self._download_adjusted(logits, table)()
        table.needs = self._everything
        self._run_eagerly(table, logits, logits)()

    def _capture(self, logits: Tensor, budget: float) -> int:
        """Records the graphs for each padded count of decoding rows."""
        if not self._sizes:
            return 0
        largest, nbytes = self._sizes.pad(max(self._slots.count, DRAFTING_STEP_TOKENS)), 0
        # Where graphs share a pool, the smaller ones then fit inside the largest.
        sizes = [each for each in self._sizes[::-1] if each <= largest]
        for needs, size in product(self._needs_to_record, sizes):
            try:
                with self._lock:
                    graph = self._record(needs, size, logits)
            except Exception as error:
                log.warning("No graph to sample %d rows, so eager: %s", size, first_line(error))
                continue
            if nbytes + graph.recording.nbytes <= budget:
                self._graphs[needs, size] = graph
                nbytes += graph.recording.nbytes
        return nbytes

    def _record(self, needs: Needs, size: int, logits: Tensor) -> _Graph:
        device, mask_bytes = self._device, self._slots.masks.shape[1]
        table = device.upload(RowTable(size).values)
        masks = device.zeros([min(size, self._slots.count), mask_bytes], torch.uint8)
        pairs = 1 if needs.top_count < 0 else 2 + needs.top_count
        output = device.zeros([size, pairs, 2], torch.float32)
        device.launch()
        recording = device.record(partial(self._run_into, output, table, masks, logits, needs))
        return _Graph(recording=recording, table=table, masks=masks, output=output)

    def _is_worth_replaying(self, needs: Needs) -> bool:
        """A graph may do more than is needed. Only a bisection has enough ops to repay that."""
        return needs.top_k or needs.top_p

    def _padded(self, count: int) -> int:
        return self._sizes.pad(count) if self._sizes else count

    def _begin(self, slot: int, settings: PenaltySettings | None) -> None:
        self._planner.begin(slot, settings)
        if settings is None:
            return
        counts = np.zeros((1, self._vocab_size), np.int32)
        counts[0, settings.prompt] = ops.IN_PROMPT
        if settings.min_tokens:
            counts[0, settings.end_tokens] |= ops.IS_END
        biases = np.zeros((1, self._vocab_size), np.float32)
        biases[0, settings.biased_tokens] = settings.biases
        upload = self._device.upload
        index = upload(np.array([slot]))
        self._history.counts.index_copy_(0, index, upload(counts))
        self._history.biases.index_copy_(0, index, upload(biases))
        self._device.launch()

    def _start_reading(
        self, logits: Tensor, requests: Sequence[SampleRequest]
    ) -> Callable[[], Tensor]:
        table = self._planner.rows_to_read(requests, self._padded(len(requests)))
        return self._download_adjusted(logits, table)

    def _download_adjusted(self, logits: Tensor, table: RowTable) -> Callable[[], Tensor]:
        rows = _sample_rows(self._device.upload(table.values), table.size)
        history = self._history if table.needs.penalties else None
        adjusted = ops.adjust_logits(self._context, logits, rows, history, None)
        return self._device.download(adjusted)

    def _replay(self, graph: _Graph, table: RowTable) -> Callable[[], Tensor]:
        self._device.stage(graph.table, table.values)
        if table.needs.masks:
            self._stage_masks(graph.masks, table)
        graph.recording.replay()
        return self._device.download(graph.output)

    def _stage_masks(self, target: Tensor, table: RowTable) -> None:
        """A static shape is written whole, so the masks repeat to fill it."""
        self._device.stage(target, self._slots.masks[np.resize(table.masked_slots, len(target))])

    def _run_eagerly(self, table: RowTable, source: Tensor, logits: Tensor) -> Callable[[], Tensor]:
        device, needs, masks = self._device, table.needs, None
        if needs.masks:
            shape = [min(table.size, self._slots.count), self._slots.masks.shape[1]]
            self._stage_masks(masks := device.empty(shape, torch.uint8), table)
        if needs.top_count >= 0:
            listed = self._most_listed if self._sizes else min(needs.top_count, self._most_listed)
            needs = needs._replace(top_count=listed)
        rows = _sample_rows(device.upload(table.values), table.size)
        return device.download(self._run(rows, masks, source, logits, needs))

    def _run_into(
        self, output: Tensor, table: Tensor, masks: Tensor, logits: Tensor, needs: Needs
    ) -> None:
        rows = _sample_rows(table, len(output))
        output.copy_(self._run(rows, masks if needs.masks else None, logits, logits, needs))
        self._device.launch()

    def _run(
        self, rows: SampleRows, masks: Tensor | None, source: Tensor, logits: Tensor, needs: Needs
    ) -> Tensor:
        """Each op is launched apart, so a device that compiles does so once for each of them."""
        context, launch = self._context, self._device.launch
        history = self._history if needs.penalties else None
        lowest = torch.zeros_like(rows.cut_off) + ops.LOWEST_EXPONENT
        adjusted = ops.adjust_logits(context, source, rows, history, masks)
        largest, tokens = ops.find_largest(context, adjusted, rows)
        launch()
        for is_needed, is_top_p in ((needs.top_k, False), (needs.top_p, True)):
            if is_needed:
                lowest = ops.find_cut_off(context, adjusted, rows, largest, lowest, is_top_p)
                launch()
        if needs.draws:
            tokens = ops.draw_tokens(context, adjusted, rows, largest, tokens, lowest)
            launch()
        accepted = ops.accept_tokens(context, tokens, rows, self._history, needs.counts)
        launch()
        if needs.top_count < 0:
            return accepted[:, None]
        scores = ops.score_tokens(context, logits, rows, accepted[:, 0], needs.top_count)
        return torch.cat([accepted[:, None], scores], 1)


def _sample_rows(table: Tensor, size: int) -> SampleRows:
    return SampleRows(*table[:, :size].unbind())


def _empty_after(wait: Callable[[], Tensor]) -> StepResult:
    wait()
    return StepResult()
