"""Quantized forms with random contents, which between them use every kind of field."""

import torch

from llm.backends.cuda.weights import PackingStore
from llm.backends.device import Device
from llm.weights.gguf.types import FLOAT16, FORMATS
from llm.weights.quantized import E2M1_LEVELS, Codes, Factor, Quantized, assemble
from llm.weights.specs import Matrix, StoredPart

_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def factor(dtype, span):
    return Factor(torch.zeros(1, 256 // span).to(dtype), span)


def assembled(name, bits, scales, offsets=(), **codes):
    data = torch.zeros(1, 256 * bits // 8, dtype=torch.uint8)
    return assemble(name, Codes(data, bits, **codes), scales, offsets, -1).format


_SHARED = factor(torch.bfloat16, 128)
FORMS = FORMATS | {
    each.name: each
    for each in (
        FLOAT16,
        assembled("zero_points", 4, [_SHARED], [_SHARED, factor(torch.uint8, 128)]),
        assembled("unsigned_8", 8, [factor(torch.float32, 16)], zero=127),
        assembled("signed_4", 4, [factor(torch.float16, 64)], kind="signed"),
        assembled("fp8", 8, [factor(torch.float32, 128)], kind="e4m3"),
        assembled(
            "nvfp4",
            4,
            [factor(torch.float8_e4m3fn, 16), factor(torch.float32, 256)],
            kind="table",
            levels=E2M1_LEVELS,
        ),
    )
}


def random_weight(form, outputs, inputs, is_reordered=False):
    """Every bit is random, but floats are finite and moderate."""
    block_format = FORMS[form]
    shape = (outputs, inputs // block_format.block_size)
    blocks = torch.randint(256, (*shape, block_format.block_bytes), dtype=torch.uint8)
    for field in (block_format.codes, *block_format.scales, *block_format.offsets):
        start = field.planes[0].starts[0] // 8
        stored = blocks[..., start : start + field.count * field.bits // 8]
        if field.kind in _FLOATS:
            values = torch.randn(*shape, field.count) / 64
            stored.copy_(values.to(_FLOATS[field.kind]).view(torch.uint8))
        elif field.kind == "e4m3":
            stored[stored & 0x7F == 0x7F] = 1
        elif field.kind == "e8m0":
            stored.copy_(stored % 8 + 118)
    return Quantized(block_format, blocks, torch.randperm(inputs) if is_reordered else None)


def stored_matrix(stack, store=None, has_bias=False, **options):
    """Gives the matrix as `store` holds it. `stack` lists each matrix's parts."""
    stack = [
        [StoredPart(each, torch.randn(each.shape[0]) if has_bias else None) for each in parts]
        for parts in stack
    ]
    outputs, inputs = sum(part.weight.shape[0] for part in stack[0]), stack[0][0].weight.shape[1]
    spec = Matrix(inputs=inputs, outputs=outputs, layouts=(), count=len(stack), **options)
    spec.data = (store or PackingStore(Device(), torch.float32)).matrix(spec, stack)
    return spec
