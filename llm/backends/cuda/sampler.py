"""Samples with the Triton kernels. They pass over idle rows, so every step can replay a graph."""

from torch import Tensor

from llm.backends.cuda.kernels import sampling as kernels
from llm.backends.tensors.sample_rows import Needs, RowTable
from llm.backends.tensors.sampler import Sampler
from llm.ops import sampling as ops
from llm.ops.sampling import SampleRows, SlotHistory
from llm.ops.table import ForwardContext, OpTable

SAMPLING_KERNELS = OpTable(definitions="none")


class KernelSampler(Sampler):
    kernels = SAMPLING_KERNELS

    @property
    def _sizes_to_compile(self) -> list[int]:
        return [1] if self._device.is_accelerator else []  # A kernel serves any number of rows.

    @property
    def _needs_to_record(self) -> list[Needs]:
        return [self._everything]

    def _is_worth_replaying(self, needs: Needs) -> bool:
        return True

    def _stage_masks(self, target: Tensor, table: RowTable) -> None:
        masks = self._slots.masks[table.masked_slots]
        self._device.stage(target[: len(masks)], masks)


@SAMPLING_KERNELS.implements(ops.adjust_logits)
def _adjust_logits(
    _: ForwardContext,
    source: Tensor,
    rows: SampleRows,
    history: SlotHistory | None,
    masks: Tensor | None,
) -> Tensor:
    return kernels.adjust(source, rows, history, masks)


@SAMPLING_KERNELS.implements(ops.find_largest)
def _find_largest(_: ForwardContext, logits: Tensor, rows: SampleRows) -> tuple[Tensor, Tensor]:
    return kernels.find_largest(logits, rows)


@SAMPLING_KERNELS.implements(ops.find_cut_off)
def _find_cut_off(
    _: ForwardContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    lowest: Tensor,
    is_top_p: bool,
) -> Tensor:
    return kernels.find_cut_off(logits, rows, largest, lowest, is_top_p)


@SAMPLING_KERNELS.implements(ops.draw_tokens)
def _draw_tokens(
    _: ForwardContext,
    logits: Tensor,
    rows: SampleRows,
    largest: Tensor,
    greedy: Tensor,
    cut_off: Tensor,
) -> Tensor:
    return kernels.draw(logits, rows, largest, greedy, cut_off)


@SAMPLING_KERNELS.implements(ops.accept_tokens)
def _accept_tokens(
    _: ForwardContext, drawn: Tensor, rows: SampleRows, history: SlotHistory, counts: bool
) -> Tensor:
    return kernels.accept(drawn, rows, history)


@SAMPLING_KERNELS.implements(ops.score_tokens)
def _score_tokens(
    _: ForwardContext, logits: Tensor, rows: SampleRows, tokens: Tensor, count: int
) -> Tensor:
    return kernels.score(logits, rows, tokens, count)
