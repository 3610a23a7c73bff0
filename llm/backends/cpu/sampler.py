"""Samples from the shared logits, and scores tokens for logprobs, in C."""

from collections.abc import Sequence
from ctypes import addressof
from typing import NamedTuple

import numpy as np

from llm.backends.cpu import memory
from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.state import write_records
from llm.backends.cpu.thread_pool import ThreadPool
from llm.runner.sampling.penalties import Penalties
from llm.step import (
    LOWEST_LOGPROB,
    NO_TOKEN,
    Floats,
    SamplePlan,
    SampleRequest,
    ScoreColumns,
    SlotTable,
    StepResult,
)


class RowToScore(NamedTuple):
    logits: Floats
    token: int
    top_count: int


class Sampler:
    def __init__(
        self, library: KernelLibrary, pool: ThreadPool, logits: Floats, slots: SlotTable
    ) -> None:
        self._library = library
        self._pool = pool
        self._logits = logits
        self._slots = slots
        self._penalties: dict[int, Penalties] = {}
        self._requests = np.zeros(slots.count * len(SampleRequest.__struct_fields__), np.int32)
        self._tokens = np.zeros(slots.count, np.int32)
        self._scratch = memory.reserve(2 * pool.size * logits.strides[0])
        shape = {"width": logits.shape[1], "stride": logits.strides[0] // logits.itemsize}
        call = library.call(
            "sample",
            logits=library.structs.Activation(data=logits.ctypes.data, **shape),
            scratch=library.structs.Activation(data=self._scratch.ctypes.data, **shape),
            requests=self._requests.ctypes.data,
            tokens=self._tokens.ctypes.data,
            masks_stride=slots.masks.shape[1] // 4,
            sampling=slots.sampling.ctypes.data,
            masks=slots.masks.ctypes.data,
        )
        self._arguments, self._calls = call.arguments, CallList([call])

    def sample(self, plan: SamplePlan) -> StepResult:
        """Leaves drafts to the engine, which asks for no row after a miss."""
        samples, _, scored, reads, edited, penalties = plan
        for slot, settings in penalties.items():
            self._penalties.pop(slot, None)
            if settings:
                self._penalties[slot] = Penalties(settings, self._logits.shape[1])
        rows = [self._read(request) for request in reads] if reads else ()
        to_score = [RowToScore(self._logits[x.logits_index], x.token, x.top_count) for x in scored]
        scores = score_rows(self._library, self._pool, to_score) if to_score else None
        drawn: dict[int, RowToScore] = {}
        tokens = self._draw(samples, drawn, edited) if samples else []
        logprobs = score_rows(self._library, self._pool, list(drawn.values())) if drawn else None
        return StepResult(
            tokens, logprobs=logprobs, logprob_slots=list(drawn), scores=scores, rows=rows
        )

    def _read(self, request: SampleRequest) -> Floats:
        row: Floats = self._logits[request.logits_index]
        if penalties := self._penalties.get(request.slot):
            penalties.apply(row := row.copy())
        return row

    def _draw(
        self,
        requests: Sequence[SampleRequest],
        drawn: dict[int, RowToScore],
        edited: Sequence[Floats],
    ) -> list[int]:
        """Draws a token for each request, and adds it to `drawn` if its slot wants logprobs."""
        top_count, raw_rows = self._slots.top_logprobs.item, {}
        for number, request in enumerate(requests):
            index, slot = request.logits_index, request.slot
            penalties = self._penalties.get(slot)
            if top_count(slot) >= 0:
                row = self._logits[index]
                is_overwritten = penalties or edited or self._slots.sampling["is_masked"][slot]
                raw_rows[number] = row.copy() if is_overwritten else row
            if edited:
                self._logits[index] = edited[number]
            elif penalties:
                penalties.apply(self._logits[index])
        write_records(self._requests, requests)
        self._arguments.request_count = len(requests)
        self._pool.run(self._calls)
        tokens: list[int] = self._tokens[: len(requests)].tolist()
        if self._penalties:
            for request, token in zip(requests, tokens, strict=True):
                if token != NO_TOKEN and (penalties := self._penalties.get(request.slot)):
                    penalties.observe(token)
        for number, row in raw_rows.items():
            slot = requests[number].slot
            drawn[slot] = RowToScore(row, max(0, tokens[number]), top_count(slot))
        return tokens


def score_rows(
    library: KernelLibrary, pool: ThreadPool, requests: list[RowToScore]
) -> ScoreColumns:
    """Scores contiguous rows of one length; see kernels/logprobs.c."""
    structs, vocab = library.structs, len(requests[0].logits)
    rows = (structs.ScoredRow * len(requests))()
    for row, (logits, token, count) in zip(rows, requests, strict=True):
        row.logits, row.token, row.count = logits.ctypes.data, token, min(count, vocab)
    max_count = max(row.count for row in rows)
    parts = (structs.PartScores * (len(rows) * library.functions.parts_in_row(vocab)))()
    likeliest = np.empty((len(rows), max_count), np.int32)
    part_likeliest = np.empty((len(parts), max_count), np.int32)
    arguments = {
        "rows": addressof(rows),
        "parts": addressof(parts),
        "likeliest": likeliest.ctypes.data,
        "part_likeliest": part_likeliest.ctypes.data,
        "row_count": len(rows),
        "vocab": vocab,
        "max_count": max_count,
    }
    pool.run(CallList([library.call(name, **arguments) for name in ("score_parts", "merge_parts")]))
    tokens: list[int] = []
    logprobs: list[float] = []
    for row, (logits, token, _), others in zip(rows, requests, likeliest.tolist(), strict=True):
        listed, largest, log_total = [token, *others[: row.found]], row.largest, row.log_total
        tokens += listed
        logprobs += [logits.item(each) - largest - log_total for each in listed]
    return ScoreColumns(
        tokens=np.array(tokens),
        logprobs=np.fmax(logprobs, LOWEST_LOGPROB),  # The floor also replaces a NaN.
        ranks=np.array([row.rank for row in rows]),
        lengths=np.array([1 + row.found for row in rows]),
    )
