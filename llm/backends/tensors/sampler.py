"""Samples on the device. Only the rows that Python reads or edits come to the host."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice, product
from typing import TypeVar, get_args

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from llm.backends.device import Device
from llm.backends.tensors.sampling import Effort, draw_tokens
from llm.runner.graphs.buckets import BucketSizes
from llm.step import Floats, SampleRequest, SlotTable

# Sorting takes about 30 bytes a logit, so rows are sampled this many at a time.
_MOST_ROWS = 32

Item = TypeVar("Item")


@dataclass
class StepLogits:
    values: Tensor  # [row, token], in float32.
    viewed: dict[int, Floats] = field(default_factory=dict)


class Sampler:
    """`latest` holds each slot's newest token, for a batch that starts before the host has it."""

    def __init__(self, device: Device, slots: SlotTable, has_static_shapes: bool) -> None:
        self.latest = device.zeros([slots.count], torch.int32)
        self._device = device
        self._slots = slots
        self._sizes = BucketSizes(1, min(_MOST_ROWS, slots.count)) if has_static_shapes else None
        self._bits = device.upload(1 << np.arange(8, dtype=np.int32))

    def warm_up(self, values: Tensor) -> None:
        """Runs every static shape, or else the largest."""
        self._device.launch()
        for size in self._sizes or [min(_MOST_ROWS, self._slots.count)]:
            self.fetch(logits := StepLogits(values), list(range(size)))
            self._write_back(logits, list(range(size)))
            for effort, is_masked in product(get_args(Effort), (False, True)):
                self._draw(values, np.zeros((size, 2), np.int64), effort, is_masked)()

    def fetch(self, logits: StepLogits, indices: list[int]) -> None:
        device = self._device
        missing = [
            index for index in indices if index not in logits.viewed and device.is_accelerator
        ]
        copies = [
            (group, device.download(logits.values.index_select(0, device.upload(np.array(group)))))
            for group in self._groups(missing)
        ]
        for group, rows in copies:
            logits.viewed.update(zip(group, rows().numpy(), strict=True))

    def view(self, logits: StepLogits, index: int) -> Floats:
        if not self._device.is_accelerator:
            return logits.values[index].numpy()
        self.fetch(logits, [index])
        return logits.viewed[index]

    def sample(self, logits: StepLogits, requests: list[SampleRequest]) -> Iterable[int]:
        self._write_back(logits, [index for index, _ in requests if index in logits.viewed])
        results = [self._start(logits.values, group) for group in self._groups(requests)]
        return islice((token for result in results for token in result().tolist()), len(requests))

    def _groups(self, items: list[Item]) -> list[list[Item]]:
        """For static shapes, the last is padded with its own last item."""
        groups = [items[at : at + _MOST_ROWS] for at in range(0, len(items), _MOST_ROWS)]
        if groups and self._sizes:
            groups[-1] += items[-1:] * (self._sizes.pad(len(groups[-1])) - len(groups[-1]))
        return groups

    def _write_back(self, logits: StepLogits, indices: list[int]) -> None:
        upload = self._device.upload
        for group in self._groups(indices):
            rows = np.stack([logits.viewed[index] for index in group])
            logits.values.index_copy_(0, upload(np.array(group)), upload(rows))
            self._device.launch()

    def _start(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], Tensor]:
        settings = self._slots.sampling[[request.slot for request in requests]]
        is_random = settings["temperature"] > 0
        is_filtered = (settings["top_k"] < logits.shape[1]) | (settings["top_p"] < 1)
        effort: Effort = "greedy"
        if is_random.any():
            effort = "sorted" if (is_random & is_filtered).any() else "random"
        return self._draw(logits, np.array(requests), effort, bool(settings["is_masked"].any()))

    def _draw(
        self, logits: Tensor, requests: np.ndarray, effort: Effort, is_masked: bool
    ) -> Callable[[], Tensor]:
        upload, vocab_size, slots = self._device.upload, logits.shape[1], requests[:, 1]
        settings = self._slots.sampling[slots]
        settings["top_k"] = settings["top_k"].clip(1, vocab_size)
        allowed = None
        if is_masked:
            masks = self._slots.masks[slots]
            masks[settings["is_masked"] == 0] = 0xFF
            allowed = (upload(masks).int()[..., None] & self._bits).flatten(1)[:, :vocab_size] != 0
        columns = settings[["temperature", "top_p", "min_p", "top_k", "draw"]]
        indices, device_slots = upload(requests.T.copy())
        tokens = draw_tokens(
            logits.index_select(0, indices),
            allowed,
            upload(structured_to_unstructured(columns, np.float32)),
            effort,
        )
        self.latest.index_copy_(0, device_slots, tokens.clamp(min=0))
        return self._device.download(tokens)
