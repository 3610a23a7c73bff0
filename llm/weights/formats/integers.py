"""Integer codes with scales and zero points, as AWQ, GPTQ and compressed-tensors store them.

A packed run of int32 words is a stream of bits, with the lowest first.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from llm.weights.formats.base import StoredWeight
from llm.weights.quantized import Codes, Deferred, Factor, Quantized, assemble, plane

WORD_BITS = 32
# Reordering works on this many words at a time, so that its temporaries stay in the cache.
_WORDS_AT_ONCE = 1 << 17


def word_count(numbers: int, bits: int) -> int:
    return -(-numbers * bits // WORD_BITS)


def as_bytes(words: Tensor) -> Tensor:
    """[..., word] to [..., byte]."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """[row, word] to the first `count` numbers of each row, in uint8."""
    width = math.gcd(bits, 8)  # A piece of this many bits never straddles two bytes.
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)
    pieces = (as_bytes(words)[..., None] >> shifts & (1 << width) - 1).flatten(1)
    pieces = torch.unflatten(pieces[:, : count * bits // width], 1, (count, -1))
    numbers = pieces[..., 0].clone()
    for index in range(1, bits // width):
        numbers |= pieces[..., index] << index * width
    return numbers


def packed_codes(words: Tensor, bits: int, order: Tensor | None) -> Codes:
    """From [word, output], with the inputs taken in `order`."""

    def read(outputs: slice, own: slice) -> Tensor:
        if order is None:
            return as_bytes(words[own.start // 4 : own.stop // 4, outputs].T)
        inputs = order[own.start * 8 // bits : own.stop * 8 // bits]
        return as_bytes(_reorder(words[:, outputs].contiguous(), bits, inputs).T)

    return Codes(Deferred((words.shape[1], 4 * len(words)), read), bits)


def _reorder(words: Tensor, bits: int, order: Tensor) -> Tensor:
    """Takes the inputs of [word, output] in `order`, without unpacking them."""
    width = math.gcd(bits, WORD_BITS)
    starts = (order[:, None] * bits + torch.arange(0, bits, width)).view(-1, WORD_BITS // width)
    rows, shifts = starts // WORD_BITS, (starts % WORD_BITS).int()
    result = words.new_zeros(len(starts), words.shape[1])
    step = -(-_WORDS_AT_ONCE // words.shape[1])
    for first in range(0, len(result), step):
        some = slice(first, first + step)
        for slot in range(WORD_BITS // width):
            pieces = words.index_select(0, rows[some, slot])
            pieces >>= shifts[some, slot, None]
            pieces &= (1 << width) - 1
            pieces <<= slot * width
            result[some] |= pieces
    return result


def take_input_order(stored: StoredWeight, suffix: str, inputs: int, span: int) -> Tensor | None:
    """Reads each input's group, and sorts the inputs by it. None if they are in order already."""
    if not stored.has(suffix):
        return None
    groups = stored.take_shaped(suffix, (torch.int32, torch.int64), [inputs]).long()
    in_order = torch.arange(inputs) // span
    if torch.equal(groups, in_order):
        return None
    groups, order = groups.sort(stable=True)
    if not torch.equal(groups, in_order):
        raise stored.error(suffix, f"does not put {span} inputs in each group")
    return order


def integer_weight(
    method: str, codes: Codes, scale: Factor, zeros: Tensor | None, order: Tensor | None = None
) -> Quantized:
    """A weight is (code - zero) * scale. Without `zeros`, zero is the middle of the range."""
    middle = 1 << codes.bits - 1 if codes.kind == "unsigned" else 0
    name = f"{method} int{codes.bits}"
    if zeros is None or bool((zeros == middle).all()):
        weight = assemble(name, codes._replace(zero=middle), [scale])
    else:
        weight = assemble(name, codes, [scale], [scale, Factor(zeros, scale.span)], -1)
    # Codes of 3, 5 or 6 bits straddle bytes, so they are described in narrower planes.
    width, field = math.gcd(codes.bits, 8), weight.format.codes
    starts = field.planes[0].starts
    planes = (plane(width, (at + bit for at in starts)) for bit in range(0, codes.bits, width))
    block_format = replace(weight.format, codes=replace(field, planes=tuple(planes)))
    return Quantized(block_format, weight.stored, order)
