"""Turns a sample plan into the table that the sampling ops read, and their output into a result."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm.backends.tensors.layout import Indices, columns, runs
from llm.ops.sampling import LOWEST_EXPONENT, NOT_GIVEN, SampleRows
from llm.step import (
    LOWEST_LOGPROB,
    Floats,
    PenaltySettings,
    SamplePlan,
    SampleRequest,
    ScoreColumns,
    ScoreRequest,
    SlotTable,
    StepResult,
)

_FIELDS = {name: index for index, name in enumerate(SampleRows._fields)}
_PADDING = {"top_count": -1, "mask_row": -1, "top_p": 1, "cut_off": LOWEST_EXPONENT}
_PENALTIES = ("is_penalized", "repetition", "presence", "frequency")
# A device may take a subnormal temperature for zero, and then divide by it.
_LOWEST_TEMPERATURE = 1e-30
# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


class Needs(NamedTuple):
    """Which of the ops have any work in a step."""

    penalties: bool = False
    counts: bool = False  # Of the tokens drawn, for later penalties.
    masks: bool = False
    top_k: bool = False
    top_p: bool = False
    draws: bool = False
    top_count: int = -1  # The most of any row.


class RowTable:
    """`values` is [field of `SampleRows`, row]. It starts as padding."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.values = np.zeros((len(_FIELDS), -(-size // _ALIGNMENT) * _ALIGNMENT), np.float32)
        self.write(0, size, number=np.arange(size), **_PADDING)
        self.needs = Needs()
        self.masked_slots: Indices = np.empty(0, np.int32)

    def write(self, start: int, end: int, **fields: NDArray[np.generic] | float) -> None:
        for name, column in fields.items():
            self.values[_FIELDS[name], start:end] = column


class RowPlanner:
    """Holds the slots' penalty settings. A table has the rows to draw, then those only scored."""

    def __init__(self, slots: SlotTable, vocab_size: int) -> None:
        self._slots = slots
        self._vocab_size = vocab_size
        self._penalties = np.zeros((slots.count, len(_PENALTIES)), np.float32)
        self._tokens_to_minimum = np.zeros(slots.count, np.int64)

    def begin(self, slot: int, settings: PenaltySettings | None) -> None:
        self._penalties[slot] = self._tokens_to_minimum[slot] = 0
        if settings:
            self._penalties[slot] = (1, settings.repetition, settings.presence, settings.frequency)
            self._tokens_to_minimum[slot] = settings.min_tokens

    def rows_to_read(self, requests: Sequence[SampleRequest], size: int) -> RowTable:
        table, (indices, slots) = RowTable(size), columns(requests, SampleRequest)
        table.write(0, len(slots), source_row=indices, given=NOT_GIVEN)
        table.needs = Needs(penalties=self._write_penalties(table, slots, 0))
        return table

    def rows_to_sample(self, plan: SamplePlan, size: int) -> RowTable:
        table, (indices, slots) = RowTable(size), columns(plan.samples, SampleRequest)
        depths: Indices | int = 0
        if plan.drafts:
            drafts = [plan.drafts.get(slot) for slot in slots.tolist()]
            lengths = np.array([1 + len(each.tokens) if each else 1 for each in drafts])
            depths = runs(np.zeros_like(lengths), lengths)
            indices, slots = runs(indices, lengths), np.repeat(slots, lengths)
        drawn, top_counts = len(slots), self._slots.top_logprobs[slots]
        table.write(0, drawn, logits_row=indices, given=NOT_GIVEN, top_count=top_counts)
        table.write(0, drawn, source_row=np.arange(drawn) if plan.edited else indices)
        is_penalized = self._write_penalties(table, slots, depths)
        needs = self._write_filters(table, slots)
        if plan.drafts:
            guesses = [each for each in drafts if each]
            places = np.flatnonzero(depths)
            table.write(0, drawn, depth=depths)
            table.values[_FIELDS["guess"], places] = [*chain(*(x.tokens for x in guesses))]
            table.values[_FIELDS["draw"], places] = [*chain(*(x.draws for x in guesses))]
        if plan.scores:
            indices, tokens, counts = columns(plan.scores, ScoreRequest)
            end = drawn + len(tokens)
            table.write(drawn, end, logits_row=indices, given=tokens, top_count=counts)
        top_count = int(table.values[_FIELDS["top_count"]][:size].max())
        # Rows that a processor has edited have had their penalties.
        penalties = is_penalized and not plan.edited
        table.needs = needs._replace(penalties=penalties, counts=is_penalized, top_count=top_count)
        return table

    def result(self, table: RowTable, output: Floats) -> StepResult:
        """`output` is [row, pair, 2]: the pair of `accept_tokens`, then those of `score_tokens`."""
        given, slots, depths, top_counts = (
            table.values[_FIELDS[name], : table.size].astype(np.int64)
            for name in ("given", "slot", "depth", "top_count")
        )
        tokens, stands = output[:, 0, 0].astype(np.int64), output[:, 0, 1] > 0
        np.subtract.at(self._tokens_to_minimum, slots[stands], 1)
        accepted: dict[int, list[int]] = {}
        for row in np.flatnonzero(stands & (depths > 0)):
            accepted.setdefault(slots.item(row), []).append(tokens.item(row))
        has_logprobs = stands & (top_counts >= 0)
        is_scored = (given != NOT_GIVEN) & (top_counts >= 0)
        return StepResult(
            tokens=tokens[stands & (depths == 0)].tolist(),
            accepted=accepted,
            logprobs=_scores(output[has_logprobs], top_counts[has_logprobs]),
            logprob_slots=slots[has_logprobs].tolist(),
            scores=_scores(output[is_scored], top_counts[is_scored]),
        )

    def _write_penalties(self, table: RowTable, slots: Indices, depths: Indices | int) -> bool:
        penalties = dict(zip(_PENALTIES, self._penalties.take(slots, axis=0).T, strict=True))
        bans_end = self._tokens_to_minimum[slots] > depths
        table.write(0, len(slots), slot=slots, bans_end=bans_end, **penalties)
        return bool(penalties["is_penalized"].any())

    def _write_filters(self, table: RowTable, slots: Indices) -> Needs:
        settings = self._slots.sampling.take(slots)
        is_random, is_masked = settings["temperature"] > 0, settings["is_masked"] > 0
        top_k = np.where(is_random, settings["top_k"], self._vocab_size)
        top_p = np.where(is_random, settings["top_p"], 1)
        temperature = np.maximum(settings["temperature"], _LOWEST_TEMPERATURE)
        table.masked_slots = slots[is_masked]
        table.write(
            0,
            len(slots),
            mask_row=np.where(is_masked, is_masked.cumsum() - 1, -1),
            temperature=np.where(is_random, temperature, 0),
            top_k=top_k,
            top_p=top_p,
            cut_off=np.log(np.maximum(settings["min_p"], np.exp(LOWEST_EXPONENT))),
            draw=settings["draw"],
        )
        return Needs(
            masks=bool(is_masked.any()),
            top_k=bool((top_k < self._vocab_size).any()),
            top_p=bool((top_p < 1).any()),
            draws=bool(is_random.any()),
        )


def _scores(output: Floats, top_counts: Indices) -> ScoreColumns | None:
    if not len(output):
        return None
    lengths = np.minimum(1 + top_counts, output.shape[1] - 1)  # A vocabulary may have fewer.
    numbers, logprobs = output[:, 1:, 0].copy(), output[:, 1:, 1]
    ranks = numbers[:, 0].astype(np.int32)
    numbers[:, 0] = output[:, 0, 0]  # The token takes the place of its rank.
    is_listed = np.arange(numbers.shape[1]) < lengths[:, None]
    return ScoreColumns(
        tokens=numbers[is_listed].astype(np.int32),
        logprobs=np.fmax(logprobs[is_listed], LOWEST_LOGPROB),  # The floor also replaces a NaN.
        ranks=ranks,
        lengths=lengths,
    )
