"""Turns an adapter's modules into updates of the model's matrices, which may be fused."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm.errors import LoadError
from llm.weights.lora.config import unsupported
from llm.weights.lora.source import LoraModule, StoredAdapter
from llm.weights.quantized import dense
from llm.weights.reader import DeclaredWeights, listed
from llm.weights.sharding import in_stored_order
from llm.weights.specs import Matrix, Part, StoredPart

# The base model's weights are widened to float32 this many rows at a time.
_ROWS_AT_ONCE = 256

ReadBase = Callable[[Matrix], list[StoredPart]]


class Update(NamedTuple):
    """With it, a matrix's weight counts as `gains * (weight + up @ down)`. All are float32."""

    matrix: Matrix
    down: Tensor  # [rank, inputs]: the ranks of all its parts, one part after another.
    up: Tensor  # [outputs, rank], block-diagonal.
    gains: Tensor | None  # [outputs], for DoRA.


def adaptable(weights: DeclaredWeights) -> list[Matrix]:
    """The matrices that the linear ops multiply by: no stacks, and no tables."""
    return [matrix for matrix in weights.matrices if matrix.whole.count == matrix.active == 1]


def check_fit(adapter: StoredAdapter, weights: DeclaredWeights) -> None:
    """Refuses an adapter with a module that the model has no place for. It needs no weights."""
    unplaced = dict(adapter.modules)
    for matrix in adaptable(weights):
        for part in _adapted_layout(matrix, adapter):
            if module := adapter.modules.get(name := _module_name(part)):
                unplaced.pop(name, None)
                if (shape := (len(module.up), module.down.shape[1])) != part.shape:
                    raise LoadError(
                        f"it was made for another model: its {name} has shape {list(shape)}, "
                        f"and the model's {list(part.shape)}"
                    )
    if unplaced:
        raise LoadError(
            f"it adapts {listed(list(unplaced))}, which this model lacks or cannot adapt. "
            "Routed experts, MLA's kv_b_proj and vision towers cannot be adapted"
        )
    if replaced := adapter.whole_weights.keys() - _vocabulary_matrices(weights).keys():
        raise unsupported(f"the whole weights of {listed(sorted(replaced))}")


def updates_of(
    adapter: StoredAdapter, weights: DeclaredWeights, read_base: ReadBase
) -> Iterator[Update]:
    """Only DoRA, and a saved copy of the embedding or the output matrix, need `read_base`."""
    for name, copy in adapter.whole_weights.items():
        base = read_base(_vocabulary_matrices(weights)[name])[0].weight
        if not torch.equal(dense(base, torch.bfloat16).bfloat16(), copy.bfloat16()):
            raise unsupported(f"the whole weights of {name}, which differ from the model's,")
    for matrix in adaptable(weights):
        parts = [_rows_of(part, adapter) for part in _adapted_layout(matrix, adapter)]
        if not parts:
            continue
        down = torch.cat([part.down.float() for part in parts])
        up: Tensor = torch.block_diag(*(part.up.float() * part.scale for part in parts))  # type: ignore[no-untyped-call]
        gains = None
        if any(part.magnitudes is not None for part in parts):
            lengths = _row_lengths(read_base(matrix), down, up).split([len(p.up) for p in parts])  # type: ignore[no-untyped-call]
            gains = torch.cat([_gains(p, own) for p, own in zip(parts, lengths, strict=True)])
        yield _for_rank(Update(matrix=matrix, down=down, up=up, gains=gains), read_base)


def _for_rank(whole: Update, read_base: ReadBase) -> Update:
    """Cuts the update as its matrix is cut. DoRA's gains are those of the whole rows."""
    if not (shard := whole.matrix.shard):
        return whole
    if shard.ordered_by:
        shard = in_stored_order(shard, read_base(shard.ordered_by)[0].weight)
    if shard.rows is None:
        return whole._replace(down=whole.down[:, shard.columns])
    gains = None if whole.gains is None else whole.gains[shard.rows]
    return whole._replace(up=whole.up[shard.rows], gains=gains)


def _module_name(part: Part) -> str:
    return part.name.removesuffix(".weight")


def _vocabulary_matrices(weights: DeclaredWeights) -> dict[str, Matrix]:
    matrices = filter(None, (weights.embedding, weights.head))
    return {_module_name(each.layouts[0][0]): each for each in matrices}


def _adapted_layout(matrix: Matrix, adapter: StoredAdapter) -> tuple[Part, ...]:
    """The layout that the adapter was trained on, which need not be that of the model's files."""
    for layout in matrix.layouts:
        if any(_module_name(part) in adapter.modules for part in layout):
            return layout
    return ()


def _rows_of(part: Part, adapter: StoredAdapter) -> LoraModule:
    """A part's module, with its outputs in the matrix's order. Without one, the rank is 0."""
    outputs, inputs = part.shape
    untouched = LoraModule(torch.empty(0, inputs), torch.empty(outputs, 0), 1, magnitudes=None)
    module = adapter.modules.get(_module_name(part), untouched)
    if part.rows is None:
        return module
    magnitudes = None if module.magnitudes is None else module.magnitudes[part.rows]
    return module._replace(up=module.up[part.rows], magnitudes=magnitudes)


def _gains(part: LoraModule, lengths: Tensor) -> Tensor:
    if part.magnitudes is None:
        return torch.ones_like(lengths)
    # A row of zeros gives zero, whatever it is multiplied by.
    return torch.where(lengths > 0, part.magnitudes.float() / lengths, 1)


def _row_lengths(base: list[StoredPart], down: Tensor, up: Tensor) -> Tensor:
    """Of the adapted weight. In NumPy, whose sums do not depend on the number of threads."""
    lengths, first = [], 0
    for weight, _ in base:
        for start in range(0, weight.shape[0], _ROWS_AT_ONCE):
            rows = dense(weight[start : start + _ROWS_AT_ONCE]).float().numpy()
            own_up = up[first : first + len(rows)]
            used = own_up.any(dim=0)
            rows = rows + np.einsum("or,ri->oi", own_up[:, used].numpy(), down[used].numpy())
            lengths.append(np.sqrt(np.square(rows).sum(axis=1)))
            first += len(rows)
    return torch.from_numpy(np.concatenate(lengths))
