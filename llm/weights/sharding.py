"""Takes one rank's rows and columns from a stored weight, and reads no others."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from llm.weights.quantized import BLOCK_SIZES, BlockFormat, Field, Quantized, Weight, plane
from llm.weights.specs import Part, Shard


def in_stored_order(shard: Shard, ordering: Weight) -> Shard:
    """Takes an MLP's hidden units in the order in which `ordering`, its second matrix, has them.

    Any order gives the same sum, and only in this one are a rank's columns whole blocks.
    """
    if not isinstance(ordering, Quantized) or (order := ordering.input_order) is None:
        return shard
    if shard.columns is not None:
        return replace(shard, columns=order[shard.columns])
    assert shard.rows is not None
    units = shard.rows % len(order)  # A gated matrix has two rows for each.
    return replace(shard, rows=shard.rows - units + order[units])


def narrowed_parts(parts: Sequence[Part], rows: Tensor | None) -> list[Part]:
    """The parts of a layout, each with those of the matrix's `rows` that lie in it."""
    if rows is None:
        return list(parts)
    narrowed, first = [], 0
    for part in parts:
        all_rows = torch.arange(part.shape[-2]) if part.rows is None else part.rows
        own = rows[(rows >= first) & (rows < first + len(all_rows))]
        narrowed.append(replace(part, rows=all_rows[own - first]))
        first += len(all_rows)
    return narrowed


def pick_rows(weight: Weight, rows: Tensor) -> Weight:
    if isinstance(index := _as_index(rows), slice):
        return weight[index]
    # Picking rows straight from a transposed view is three times as slow.
    return (weight.contiguous() if isinstance(weight, Tensor) else weight)[index]


def pick_columns(weight: Weight, columns: Tensor) -> Weight:
    """A quantized matrix keeps its values exactly, in smaller blocks if a block must be cut.

    It is dequantized only if the columns are not even runs of the smallest block.
    """
    if isinstance(weight, Tensor):
        return weight[:, _as_index(columns)]
    order, block_size = weight.input_order, weight.format.block_size
    stored, new_order = (columns if order is None else order.argsort()[columns]).sort()
    sizes = (size for size in BLOCK_SIZES if size <= block_size and _are_runs(stored, size))
    if (size := next(sizes, None)) is None:
        return weight.dequantize()[:, columns]
    used, places = torch.unique_consecutive(stored // block_size, return_inverse=True)
    block_format, blocks = weight.format, weight.blocks_at(used)
    if size < block_size:
        within = places * block_size + stored % block_size
        block_format, blocks = _in_smaller_blocks(block_format, blocks, within, size)
    is_in_order = torch.equal(new_order, torch.arange(len(columns)))
    return Quantized(block_format, blocks, None if is_in_order else new_order)


def _as_index(picked: Tensor) -> slice | Tensor:
    """A slice where one will do, since that makes a view of the file and no copy."""
    first = int(picked[0])
    is_run = torch.equal(picked, torch.arange(first, first + len(picked)))
    return slice(first, first + len(picked)) if is_run else picked


def _are_runs(ascending: Tensor, size: int) -> bool:
    """Whether they fill whole blocks of this size."""
    return len(torch.unique_consecutive(ascending // size)) * size == len(ascending)


def _in_smaller_blocks(
    old: BlockFormat, blocks: Tensor, columns: Tensor, size: int
) -> tuple[BlockFormat, Tensor]:
    """Gives each number whole bytes. That wastes no memory, since back ends repack the bits."""
    fields: dict[Field, Field] = {}
    pieces: list[Tensor] = []
    for field in dict.fromkeys((old.codes, *old.scales, *old.offsets)):
        span, start = old.block_size // field.count, sum(each.shape[-1] for each in pieces)
        numbers = field.read_bits(blocks).flatten(1)[:, columns[:: min(span, size)] // span]
        width = -(-field.bits // 8)
        as_bytes = torch.stack([(numbers >> 8 * at).to(torch.uint8) for at in range(width)], -1)
        pieces.append(as_bytes.view(len(blocks), len(columns) // size, -1))
        starts = range(8 * start, 8 * (start + pieces[-1].shape[-1]), 8 * width)
        fields[field] = replace(field, planes=(plane(field.bits, starts),))
    joined = torch.cat(pieces, dim=-1)
    block_format = replace(
        old,
        block_bytes=joined.shape[-1],
        codes=fields[old.codes],
        scales=tuple(fields[each] for each in old.scales),
        offsets=tuple(fields[each] for each in old.offsets),
    )
    return block_format, joined
