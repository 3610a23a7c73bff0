"""Random quantized matrices for the C kernels, in formats of every shape that they take."""

import random

import torch

from llm.weights.gguf import types
from llm.weights.quantized import BlockFormat, Field, Quantized, plane
from llm.weights.specs import Linear, Matrix, StoredPart, dense_linear

_FLOATS = {
    "float32": (torch.float32, torch.int32),
    "bfloat16": (torch.bfloat16, torch.int16),
    "float16": (torch.float16, torch.int16),
    "e4m3": (torch.float8_e4m3fn, torch.uint8),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
}


def shuffled_format(name, size, codes, scales=(), offsets=(), **options):
    """Each field is (count, bits, kind, its own options), and its bits lie anywhere in a block."""
    specs = list(dict.fromkeys([(size, *codes), *scales, *offsets]))
    total = -(-sum(count * bits for count, bits, *_ in specs) // 8)
    positions = iter(random.Random(0).sample(range(8 * total), 8 * total))
    fields = {}
    for spec in specs:
        count, bits, kind, *extra = spec
        planes = tuple(plane(1, [next(positions) for _ in range(count)]) for _ in range(bits))
        option = {"levels" if kind == "table" else "zero": each for each in extra}
        fields[spec] = Field(planes, kind, **option)
    return BlockFormat(
        name=name,
        block_bytes=total,
        codes=fields[specs[0]],
        scales=tuple(map(fields.get, scales)),
        offsets=tuple(map(fields.get, offsets)),
        **options,
    )


_WIDE_LEVELS = (-128, -100, -80, -60, -45, -30, -20, -9, 0, 11, 24, 39, 55, 70, 90, 127)
_NARROW_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF, _SHARED = (1, 16, "float16"), (1, 16, "bfloat16")
FORMATS = {
    each.name: each
    for each in [
        shuffled_format("2 bits", 256, (2, "unsigned"), [(16, 4, "unsigned"), _HALF],
                        [(16, 4, "unsigned", 1), (1, 32, "float32")], offset_sign=-1),
        shuffled_format("3 bits", 256, (3, "unsigned", 4), [_HALF, (16, 6, "unsigned", 32)]),
        shuffled_format("4 bits", 32, (4, "unsigned", 8), [_HALF]),
        shuffled_format("zero points", 128, (4, "unsigned"), [_SHARED],
                        [(1, 4, "unsigned", -1), _SHARED], offset_sign=-1),
        shuffled_format("5 bits", 32, (5, "signed"), [_HALF], [_SHARED]),
        shuffled_format("6 bits", 256, (6, "unsigned", 32), [(16, 8, "signed"), _HALF]),
        shuffled_format("signed bytes", 32, (8, "signed"), [_HALF]),
        shuffled_format("bytes", 64, (8, "unsigned", 100), [(4, 32, "float32")], [_HALF]),
        shuffled_format("wide table", 32, (4, "table", _WIDE_LEVELS), [_HALF]),
        shuffled_format("narrow table", 32, (4, "table", _NARROW_LEVELS), [(1, 8, "e8m0", 1)]),
        shuffled_format("e4m3 scales", 64, (4, "table", _NARROW_LEVELS),
                        [(4, 8, "e4m3"), (1, 32, "float32")]),
        shuffled_format("e4m3", 128, (8, "e4m3"), [(1, 32, "float32")]),
        shuffled_format("float16", 32, (16, "float16")),
    ]
} | types.FORMATS  # fmt: skip


def random_weights(block_format, outputs, inputs, *, has_order=False):
    """Its floats are finite, and some of them subnormal."""
    shape = (outputs, inputs // block_format.block_size)
    blocks = torch.randint(256, (*shape, block_format.block_bytes), dtype=torch.uint8)
    for field in {block_format.codes, *block_format.scales, *block_format.offsets}:
        if field.kind in _FLOATS:
            dtype, words = _FLOATS[field.kind]
            values = torch.randn(*shape, field.count) * (1e-4 if dtype == torch.float16 else 0.05)
            values = values.abs() if field.kind == "e8m0" else values
            _write(blocks, field, values.to(dtype).view(words).long())
    return Quantized(block_format, blocks, torch.randperm(inputs) if has_order else None)


def _write(blocks, field, numbers):
    bits = (blocks[..., None] >> torch.arange(8) & 1).flatten(-2)
    positions = [
        [at + bit for at in each.starts] for each in field.planes for bit in range(each.bits)
    ]
    for shift, places in enumerate(positions):
        bits[..., places] = numbers >> shift & 1
    blocks[:] = (bits.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1)


class Stored(Linear):
    """The definitions read it as a dense matrix, and the kernels load its `stack`."""


def stored_matrix(*stack, has_bias=False, **options):
    """Each argument is the weights of one matrix's parts."""

    def part(weight):
        return StoredPart(weight, torch.randn(weight.shape[0]) * 1e-3 if has_bias else None)

    parts = [list(map(part, weights)) for weights in stack]
    data = Stored(*dense_linear([x for each in parts for x in each], torch.float32))
    data.stack, (outputs, inputs) = parts, data.weight.shape
    count = len(stack)
    return Matrix(
        inputs=inputs, outputs=outputs // count, layouts=(), count=count, data=data, **options
    )


def exact_operands(rows, inputs, order=None):
    """Values that lose nothing as bf16, nor as bytes with a scale for every 32."""
    codes = torch.randint(-127, 128, (rows, inputs // 32, 32))
    codes[..., 5] = 127
    values = (codes * 2.0 ** torch.randint(-9, -5, (*codes.shape[:2], 1))).flatten(1)
    return values if order is None else values[:, order.argsort()]
