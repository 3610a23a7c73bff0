"""Samples on the device. Only the rows that Python reads or edits come to the host."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import get_args

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from llm.backends.tensors.sampling import Effort, draw_tokens
from llm.devices.base import Device
from llm.engine.rows import Floats, Pick, Rows
from llm.graphs.buckets import Ladder

# Sorting takes about 30 bytes a logit, so more rows than this take turns.
_MOST_ROWS = 32


@dataclass
class StepLogits:
    values: Tensor  # [row, token], in float32.
    viewed: dict[int, Floats] = field(default_factory=dict)


class Sampler:
    """`latest` holds each row's newest token, for a pass that starts before the host has it."""

    def __init__(self, device: Device, rows: Rows, has_static_shapes: bool) -> None:
        self.latest = device.zeros([rows.count], torch.int32)
        self._device = device
        self._rows = rows
        self._sizes = Ladder(1, min(_MOST_ROWS, rows.count)) if has_static_shapes else None
        self._bits = device.upload(1 << np.arange(8, dtype=np.int32))

    def warm_up(self, values: Tensor) -> None:
        """Runs every static shape."""
        if not self._sizes:
            return
        self._device.launch()
        self._write_back(values, 0, self.view(StepLogits(values), 0))
        for size, effort, is_masked in product(self._sizes, get_args(Effort), (False, True)):
            self._draw(values, np.zeros((size, 2), np.int64), effort, is_masked)()

    def view(self, logits: StepLogits, index: int) -> Floats:
        if not self._device.is_card:
            return logits.values[index].numpy()
        if index not in logits.viewed:
            row = logits.values.index_select(0, self._device.upload(np.array([index])))
            logits.viewed[index] = self._device.download(row)().numpy()[0]
        return logits.viewed[index]

    def sample(self, logits: StepLogits, picks: list[Pick]) -> Iterable[int]:
        if not picks:
            self._device.wait()
        for index, _ in picks:
            if (row := logits.viewed.get(index)) is not None:
                self._write_back(logits.values, index, row)
        groups = [picks[at : at + _MOST_ROWS] for at in range(0, len(picks), _MOST_ROWS)]
        results = [(self._start(logits.values, group), len(group)) for group in groups]
        return (token for result, count in results for token in result()[:count].tolist())

    def _write_back(self, logits: Tensor, index: int, row: Floats) -> None:
        upload = self._device.upload
        logits.index_copy_(0, upload(np.array([index])), upload(row[None]))
        self._device.launch()

    def _start(self, logits: Tensor, picks: list[Pick]) -> Callable[[], Tensor]:
        if self._sizes:
            picks = picks + picks[-1:] * (self._sizes.pad(len(picks)) - len(picks))
        settings = self._rows.sampling[[pick.row for pick in picks]]
        is_random = settings["temperature"] > 0
        is_filtered = (settings["top_k"] < logits.shape[1]) | (settings["top_p"] < 1)
        effort: Effort = "greedy"
        if is_random.any():
            effort = "sorted" if (is_random & is_filtered).any() else "random"
        return self._draw(logits, np.array(picks), effort, bool(settings["is_masked"].any()))

    def _draw(
        self, logits: Tensor, picks: np.ndarray, effort: Effort, is_masked: bool
    ) -> Callable[[], Tensor]:
        upload, vocab_size, rows = self._device.upload, logits.shape[1], picks[:, 1]
        settings = self._rows.sampling[rows]
        settings["top_k"] = settings["top_k"].clip(1, vocab_size)
        allowed = None
        if is_masked:
            masks = self._rows.masks[rows]
            masks[settings["is_masked"] == 0] = 0xFF
            allowed = (upload(masks).int()[..., None] & self._bits).flatten(1)[:, :vocab_size] != 0
        columns = settings[["temperature", "top_p", "min_p", "top_k", "draw"]]
        indices, device_rows = upload(picks.T.copy())
        tokens = draw_tokens(
            logits.index_select(0, indices),
            allowed,
            upload(structured_to_unstructured(columns, np.float32)),
            effort,
        )
        self.latest.index_copy_(0, device_rows, tokens.clamp(min=0))
        return self._device.download(tokens)
