"""Reads the weights that a model declares into the form that a back end keeps them in."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from llm.errors import LoadError
from llm.progress import with_progress
from llm.weights.quantized import Quantized, Weight, dense
from llm.weights.sharding import in_stored_order, narrowed_parts, pick_columns, pick_rows
from llm.weights.specs import OUTPUT_MATRIX, Matrix, Part, Shard, StoredPart, Vector

log = logging.getLogger(__name__)

# Where a checkpoint may keep its text model, and the output matrix that goes with it.
_ROOTS = {
    "model.": "",
    "language_model.model.": "language_model.",
    "model.language_model.": "",
    "model.text_model.": "",
    "backbone.": "",
    "bert.": "",
    "roberta.": "",
    "mpnet.": "",
    "": "",  # It was saved without a head.
}
_OUTSIDE_THE_ROOT = (OUTPUT_MATRIX, "classifier.", "head.")
# Older checkpoints store RoPE's frequencies, which follow from the config.
_DERIVED = r".*rotary_emb\.inv_freq"
_NAMES_IN_A_MESSAGE = 3


class Tensors(Protocol):
    """A checkpoint, or a part of one."""

    def tensor_names(self) -> Collection[str] | None: ...

    def read(self, name: str) -> Weight: ...


class WeightStore(Protocol):
    """Copies what it is given, so that the checkpoint's mapping can be released."""

    def matrix(self, spec: Matrix, stack: Iterable[Sequence[StoredPart]]) -> Any: ...

    def vector(self, values: Tensor) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class DeclaredWeights:
    matrices: list[Matrix]
    vectors: list[Vector]
    embedding: Matrix
    head: Matrix | None = None  # The output matrix, of a model that generates.
    is_tied: bool = False  # Without an output matrix of its own, the model uses the embedding.
    skipped: tuple[str, ...]  # Regular expressions, found in the names of tensors left on purpose.


def check_tensor_names(weights: DeclaredWeights, names: Collection[str]) -> None:
    """Refuses a checkpoint that lacks a declared tensor, or has one that nothing would read."""
    _Reader(weights, names).refuse_mismatch()


def read_weights(weights: DeclaredWeights, checkpoint: Tensors, store: WeightStore) -> None:
    """Sets the `data` of every declared weight, from a checkpoint whose files are fetched."""
    reader = _Reader(weights, checkpoint.tensor_names() or ())
    reader.refuse_mismatch()
    reader.read(checkpoint, store)


def read_stored_parts(
    weights: DeclaredWeights, checkpoint: Tensors, matrix: Matrix
) -> list[StoredPart]:
    """Reads one matrix that is no stack again, in the form that its file has, and whole."""
    return _Reader(weights, checkpoint.tensor_names() or ()).stored_parts(checkpoint, matrix)


def without_root(name: str) -> str:
    """A name in a transformers model, as the weight specs have it."""
    for root in sorted(_ROOTS, key=len, reverse=True):
        if name == _ROOTS[root] + OUTPUT_MATRIX:
            return OUTPUT_MATRIX
        if name.startswith(root):
            return name.removeprefix(root)
    return name


class _Reader:
    """Matches the declared weights with a checkpoint's tensor names."""

    def __init__(self, weights: DeclaredWeights, names: Collection[str]) -> None:
        self._weights = weights
        self._names = names
        stored = [layout[0].name for layout in weights.embedding.layouts]
        roots = (root for root in _ROOTS for name in stored if root + name in names)
        self._root = next(roots, "model.")
        has_head = weights.head and self._full_name(weights.head.layouts[0][0].name) in names
        self._shares_embedding = weights.is_tied and not has_head
        self._dequantized = 0  # Matrices whose blocks could not be cut for a rank.
        self._matrices = [
            matrix
            for matrix in weights.matrices
            if not (matrix is weights.head and self._shares_embedding)
        ]

    def read(self, checkpoint: Tensors, store: WeightStore) -> None:
        weights = self._weights
        for vector in weights.vectors:
            vector.data = store.vector(self._vector(checkpoint, vector))
        # A tied config does not always mean equal tensors. transformers then uses both.
        shares = self._shares_embedding or (weights.is_tied and self._head_is_a_copy(checkpoint))
        matrices = [each for each in self._matrices if not (shares and each is weights.head)]
        for matrix in with_progress(matrices, "Loading weights", "matrix"):
            matrix.data = store.matrix(matrix, self._stack(checkpoint, matrix))
        if shares and weights.head:
            weights.head.data = weights.embedding.data
        if self._dequantized:
            log.warning(
                "%d matrices are dequantized, since this rank's inputs lie scattered in their "
                "blocks, or fill no whole one",
                self._dequantized,
            )

    def stored_parts(self, checkpoint: Tensors, matrix: Matrix) -> list[StoredPart]:
        is_shared = matrix is self._weights.head and self._shares_embedding
        stored = self._weights.embedding if is_shared else matrix
        return next(self._stack(checkpoint, stored.whole))

    def refuse_mismatch(self) -> None:
        required = [self._full_name(each.name) for each in self._weights.vectors if each.name]
        optional = []
        for matrix in self._matrices:
            for part in self._layout(matrix):
                for index in range(matrix.whole.count):
                    required.append(self._full_name(part.name, index))
                    optional += [self._full_name(part.bias, index)] if part.bias else []
        # A model may have no biases of some kind, but not in only some of its layers or experts.
        stored = {_without_numbers(name) for name in optional if name in self._names}
        required += [name for name in optional if _without_numbers(name) in stored]
        if missing := [name for name in dict.fromkeys(required) if name not in self._names]:
            raise LoadError(f"the weights lack {listed(missing)}, which config.json implies")
        is_skipped = re.compile("|".join([_DERIVED, *self._weights.skipped])).search
        unread = set(self._names).difference(required, optional)
        if unread := {name for name in unread if not is_skipped(name)}:
            raise LoadError(
                f"the weights hold {listed(sorted(unread))}, which config.json has no use for"
            )

    def _full_name(self, name: str, index: int = 0) -> str:
        prefix = _ROOTS[self._root] if name.startswith(_OUTSIDE_THE_ROOT) else self._root
        return prefix + name.format(index)

    def _layout(self, matrix: Matrix) -> tuple[Part, ...]:
        stored = (each for each in matrix.layouts if self._full_name(each[0].name) in self._names)
        return next(stored, matrix.layouts[0])

    def _head_is_a_copy(self, checkpoint: Tensors) -> bool:
        assert self._weights.head
        [[head]], [[embedding]] = (
            self._stack(checkpoint, each) for each in (self._weights.head, self._weights.embedding)
        )
        return head.bias is None and _are_equal(head.weight, embedding.weight)

    def _vector(self, checkpoint: Tensors, vector: Vector) -> Tensor:
        if vector.name:
            values = _read_dense(checkpoint, self._full_name(vector.name), vector.shape).float()
        else:
            values = torch.ones(vector.shape)
        return (vector.transform(values) if vector.transform else values).flatten()

    def _stack(self, checkpoint: Tensors, matrix: Matrix) -> Iterator[list[StoredPart]]:
        shard, layout = matrix.shard, self._layout(matrix)
        if shard and shard.ordered_by:
            [ordering] = self._layout(shard.ordered_by)
            shard = in_stored_order(shard, self._stored(checkpoint, ordering, 0).weight)
        members = (shard and shard.members) or range(matrix.count)
        parts = (
            map(partial(self._cut, part, shard), self._part(checkpoint, part, members))
            for part in narrowed_parts(layout, shard.rows if shard else None)
        )
        return map(list, zip(*parts, strict=True))

    def _part(self, checkpoint: Tensors, part: Part, members: range) -> Iterator[StoredPart]:
        """For each of these matrices of a stack. A tensor that holds them all is read once."""
        if "{}" in part.name:
            return (self._stored(checkpoint, part, index) for index in members)
        return _unstacked(self._stored(checkpoint, part, 0), members)

    def _cut(self, part: Part, shard: Shard | None, stored: StoredPart) -> StoredPart:
        weight, bias = stored
        if part.rows is not None:
            weight, bias = pick_rows(weight, part.rows), None if bias is None else bias[part.rows]
        if not shard or shard.columns is None:
            return StoredPart(weight[:], bias)  # What is deferred is read now, to free the mapping.
        own = pick_columns(weight, shard.columns)
        if isinstance(weight, Quantized) and isinstance(own, Tensor):
            self._dequantized += 1
        return StoredPart(own, None if shard.rank.index else bias)

    def _stored(self, checkpoint: Tensors, part: Part, index: int) -> StoredPart:
        weight = _read_matrix(checkpoint, self._full_name(part.name, index), part)
        if part.bias and (name := self._full_name(part.bias, index)) in self._names:
            return StoredPart(weight, _read_dense(checkpoint, name, tuple(weight.shape[:-1])))
        return StoredPart(weight)


def _unstacked(whole: StoredPart, members: range) -> Iterator[StoredPart]:
    weight, bias = whole
    if len(weight.shape) == 2:
        yield whole
    else:
        for index in members:
            yield StoredPart(weight[index], None if bias is None else bias[index])


def _read_matrix(checkpoint: Tensors, name: str, part: Part) -> Weight:
    weight, shape = checkpoint.read(name), part.shape
    if isinstance(weight, Tensor):
        transposed = (*shape[:-2], shape[-1], shape[-2])
        if part.is_transposed or (part.may_be_transposed and shape != weight.shape == transposed):
            _check_shape(name, weight, transposed)
            weight = weight.mT
    _check_shape(name, weight, shape)
    return part.view(dense(weight)) if part.view else weight


def _read_dense(checkpoint: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    _check_shape(name, weight := checkpoint.read(name), shape)
    return dense(weight)


def _check_shape(name: str, weight: Weight, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise LoadError(
            f"{name} has shape {list(weight.shape)}, but config.json implies {list(shape)}"
        )


def _are_equal(first: Weight, second: Weight) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.format == second.format and torch.equal(first.blocks, second.blocks)
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_MESSAGE
    return ", ".join(names[:_NAMES_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
