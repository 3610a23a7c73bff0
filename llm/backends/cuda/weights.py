"""Keeps quantized matrices quantized on the card, and quantizes dense ones if it is asked to."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product

import torch
from torch import Tensor

from llm.backends.cuda.panels import PANEL, RUN, PackedLinear, Section, layout_of, pack
from llm.backends.cuda.quantize import dense_format, to_blocks
from llm.backends.device import Device
from llm.backends.rounding import bits_of, kept_format
from llm.backends.tensors.weights import WEIGHTS_AT_ONCE, TensorStore
from llm.device_lock import DEVICE_LOCKS
from llm.weights.quantized import BlockFormat, Quantized, Weight, format_of
from llm.weights.specs import Linear, Matrix, Role, StoredPart, joined_bias

# One part of a matrix, as each matrix of the stack has it.
PartStack = Sequence[Weight]


class PackingStore(TensorStore):
    """Floats are quantized to `bits`, unless that is 16."""

    def __init__(self, device: Device, dtype: torch.dtype, bits: int = 16) -> None:
        super().__init__(device, dtype)
        self._bits = bits
        self.stored_formats: set[BlockFormat] = set()  # Those of the file that were kept.

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> Linear | PackedLinear:
        if spec.role == "precise" or spec.inputs % RUN:
            return self._dense(spec, stack)
        matrices = list(stack)
        parts = list(zip(*([part.weight for part in each] for each in matrices), strict=True))
        # One launch serves all the experts, so they must share a format.
        is_uneven = any(format_of(each) != format_of(part[0]) for part in parts for each in part)
        if is_uneven or not (self._bits < 16 or any(format_of(part[0]) for part in parts)):
            return self._dense(spec, matrices)
        sections, first = [], 0
        for _, alike in groupby(parts, key=_section_key):
            sections.append(self._section(list(alike), first, spec.role))
            first = sections[-1].outputs.stop
        bias = self._bias(spec, [joined_bias(each) for each in matrices])
        return PackedLinear(sections=sections, bias=bias, dtype=self._dtype)

    def _section(self, parts: list[PartStack], first: int, role: Role) -> Section:
        sample, bits = parts[0][0], bits_of(role, self._bits)
        stored, inputs = format_of(sample), sample.shape[-1]
        if target := kept_format(sample, role, self._bits):
            self.stored_formats.add(target)
        else:
            target = dense_format(bits, self._dtype)
        layout, width = layout_of(target, inputs), sum(part[0].shape[0] for part in parts)
        with DEVICE_LOCKS[self._device.kind]:
            shape = [len(parts[0]), -(-width // PANEL), layout.words, PANEL]
            words = self._device.zeros(shape, torch.int32)
        done = 0
        for part in parts:
            for matrices, start, piece in _pieces(part):
                with DEVICE_LOCKS[self._device.kind]:
                    piece = self._device.copy(piece, piece.dtype)
                    if target is not stored:
                        piece = stored.dequantize(piece).flatten(-2) if stored else piece
                        piece = to_blocks(piece, bits, self._dtype)
                    rows = done + start + torch.arange(piece.shape[1], device=piece.device)
                    words[matrices].mT[:, rows // PANEL, rows % PANEL] = pack(target, piece)
            done += part[0].shape[0]
        self.kept.add(target.name)
        orders = _input_orders(parts[0])
        return Section(
            outputs=slice(first, first + width),
            layout=layout,
            words=words,
            input_order=None if orders is None else self._device.copy(orders, torch.int64),
        )


def _pieces(part: PartStack) -> Iterator[tuple[slice, int, Tensor]]:
    """Some outputs of a large matrix, or several small matrices, and where they belong."""
    outputs, inputs = part[0].shape
    step = max(1, WEIGHTS_AT_ONCE // inputs)
    together = max(1, step // outputs)
    stored = [each.blocks if isinstance(each, Quantized) else each for each in part]
    for index, start in product(range(0, len(part), together), range(0, outputs, step)):
        matrices = slice(index, index + together)
        yield matrices, start, torch.stack([x[start : start + step] for x in stored[matrices]])


def _input_orders(part: PartStack) -> Tensor | None:
    orders = [each.input_order if isinstance(each, Quantized) else None for each in part]
    if all(order is None for order in orders):
        return None
    unchanged = torch.arange(part[0].shape[-1])
    return torch.stack([unchanged if order is None else order.long() for order in orders])


def _section_key(part: PartStack) -> tuple[BlockFormat | None, bytes | None]:
    orders = _input_orders(part)
    return format_of(part[0]), None if orders is None else orders.numpy().tobytes()
