"""Samples from the shared logits, in C."""

import numpy as np

from llm.backends.cpu import memory
from llm.backends.cpu.library import CallList, KernelLibrary
from llm.backends.cpu.state import write_records
from llm.backends.cpu.thread_pool import ThreadPool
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
