"""Samples from the shared logits, and scores tokens for logprobs, in C."""

from ctypes import addressof

import numpy as np

from llm.backends.cpu import memory
from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.state import write_records
from llm.backends.cpu.thread_pool import ThreadPool
from llm.runner.sampling.logprobs import ScoreRequest, Scores
from llm.step import Floats, SampleRequest, SlotTable


class Sampler:
    def __init__(
        self, library: KernelLibrary, pool: ThreadPool, logits: Floats, slots: SlotTable
    ) -> None:
        self._pool = pool
        self._requests = np.zeros(slots.count * len(SampleRequest._fields), np.int32)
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

    def sample(self, requests: list[SampleRequest]) -> list[int]:
        write_records(self._requests, requests)
        self._arguments.request_count = len(requests)
        self._pool.run(self._calls)
        tokens: list[int] = self._tokens[: len(requests)].tolist()
        return tokens


def score_rows(
    library: KernelLibrary, pool: ThreadPool, requests: list[ScoreRequest]
) -> list[Scores]:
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
    return [
        Scores(
            largest=row.largest,
            log_total=row.log_total,
            rank=row.rank,
            likeliest=tokens[: row.found],
        )
        for row, tokens in zip(rows, likeliest.tolist(), strict=True)
    ]
