"""The ops that only images need: those of the tower, and the one that feeds the decoder."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.media import Positions
from llm.ops.context import EagerContext, TensorContext, TokenInputs
from llm.ops.table import OpTable, dynamic_op, op
from llm.step import Chunk, Floats
from llm.weights.specs import Vector


class TowerContext(EagerContext):
    """One tile is one chunk, whose tokens are its patches. It has no cache."""

    def __init__(
        self,
        kernels: OpTable,
        patches: int,
        upload: Callable[[NDArray[Any]], Tensor],
        dtype: torch.dtype,
    ) -> None:
        zeros = torch.zeros(patches, dtype=torch.int32).numpy()
        inputs = TokenInputs(*[upload(zeros)] * len(TokenInputs._fields))
        chunks = [Chunk(slot=0, start=0, length=patches, logits=0, is_prompt=True)]
        super().__init__(
            kernels, inputs, chunks=chunks, states=(), page_tables=zeros, upload=upload
        )
        self.dtype = dtype


@op
def place_images(context: TensorContext, hidden: Tensor, part: int) -> Tensor:
    """Puts one part of the tower's embeddings into the rows of image tokens.

    Part 0 replaces those rows, and later parts are added to them. It may overwrite `hidden`.
    """
    if context.media.embeddings is None:
        return hidden
    width, rows = hidden.shape[1], torch.tensor(context.media.embedding_rows) >= 0
    values = torch.tensor(context.media.embeddings[:, part * width : (part + 1) * width])
    return hidden.index_put((rows.to(hidden.device),), values.to(hidden), accumulate=part > 0)


@dynamic_op
def from_host(context: TowerContext, values: Floats) -> Tensor:
    """Makes an activation of an array with a row for each patch."""
    return torch.from_numpy(values).to(context.inputs.tokens.device, context.dtype)


@dynamic_op
def to_host(context: TowerContext, x: Tensor) -> Floats:
    return x.float().cpu().numpy()


@dynamic_op
def blend_rows(context: TowerContext, table: Vector, indices: Positions, weights: Floats) -> Tensor:
    """Gives each patch a weighted sum of a table's rows. Both arrays are [patch, tap]."""
    rows = table.data.view(-1, table.shape[-1])[indices]
    blended: Tensor = (rows * torch.from_numpy(weights).to(rows)[..., None]).sum(1)
    return blended.to(context.dtype)


@op
def merge_rows(context: TensorContext, x: Tensor, count: int, averages: bool) -> Tensor:
    """Makes one row of each `count` rows: their mean, or all of them side by side."""
    groups = x.reshape(-1, count, x.shape[1])
    return groups.mean(1) if averages else groups.flatten(1)


@op
def clamp(context: TensorContext, x: Tensor, lowest: Vector, highest: Vector) -> Tensor:
    """Limits all values by two stored numbers."""
    return x.clamp(lowest.data.to(x), highest.data.to(x))


@op
def standardize(context: TensorContext, x: Tensor, means: Vector, scales: Vector) -> Tensor:
    """Subtracts from each column its mean, and then multiplies it by its scale."""
    result: Tensor = (x - means.data) * scales.data
    return result.to(x.dtype)
