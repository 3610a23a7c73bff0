"""Samples with the Triton kernels. They pass over idle rows, so every step can replay a graph."""

import torch
from torch import Tensor

from llm.backends.cuda.kernels import sampling as kernels
from llm.backends.device import Device
from llm.backends.tensors.sample_rows import Needs, RowTable
from llm.backends.tensors.sampler import Sampler
from llm.ops import sampling as ops
from llm.ops.sampling import SampleRows, SlotHistory
from llm.ops.table import ForwardContext, OpTable
from llm.step import SlotTable

SAMPLING_KERNELS = OpTable(definitions="none")


class SamplingContext(ForwardContext):
    """Holds the kernels' large buffers, so that no graph has to."""

    def __init__(self, device: Device, most_rows: int, vocab_size: int) -> None:
        super().__init__(SAMPLING_KERNELS)
        self.adjusted = device.zeros([most_rows, vocab_size], torch.float32)
        self.candidates = device.zeros([most_rows, vocab_size], torch.float32)


class KernelSampler(Sampler):
    def __init__(
        self, device: Device, slots: SlotTable, vocab_size: int, has_static_shapes: bool
    ) -> None:
        super().__init__(device, slots, vocab_size, has_static_shapes)
        self._context = SamplingContext(device, slots.max_logits, vocab_size)

    @property
    def _sizes_to_compile(self) -> list[int]:
        return [1] if self._device.is_accelerator else []  # A kernel serves any number of rows.

    def _is_worth_replaying(self, needs: Needs) -> bool:
        return True

    def _stage_masks(self, target: Tensor, table: RowTable) -> None:
        masks = self._slots.masks[table.masked_slots]
        self._device.stage(target[: len(masks)], masks)


@SAMPLING_KERNELS.implements(ops.adjust_logits)
def _adjust_logits(
    context: SamplingContext,
    source: Tensor,
    rows: SampleRows,
    history: SlotHistory | None,
    masks: Tensor | None,
) -> Tensor:
    adjusted = context.adjusted[: len(rows.number)]
    kernels.adjust(source, rows, history, masks, adjusted)
    return adjusted


@SAMPLING_KERNELS.implements(ops.find_largest)
def _find_largest(_: SamplingContext, logits: Tensor, rows: SampleRows) -> tuple[Tensor, Tensor]:
    return kernels.find_largest(logits, rows)


@SAMPLING_KERNELS.implements(ops.find_cut_off)
def _find_cut_off(
    context: SamplingContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    lowest: Tensor,
    is_top_p: bool,
) -> Tensor:
    return kernels.find_cut_off(logits, rows, largest, lowest, is_top_p, context.candidates)


@SAMPLING_KERNELS.implements(ops.draw_tokens)
def _draw_tokens(
    _: SamplingContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    greedy: Tensor,
    cut_off: Tensor,
) -> Tensor:
    return kernels.draw(logits, rows, largest, greedy, cut_off)


@SAMPLING_KERNELS.implements(ops.accept_tokens)
def _accept_tokens(
    _: SamplingContext, drawn: Tensor, rows: SampleRows, history: SlotHistory
) -> Tensor:
    return kernels.accept(drawn, rows, history)


@SAMPLING_KERNELS.implements(ops.score_tokens)
def _score_tokens(
    _: SamplingContext, logits: Tensor, rows: SampleRows, tokens: Tensor, count: int
) -> Tensor:
    return kernels.score(logits, rows, tokens, count)
