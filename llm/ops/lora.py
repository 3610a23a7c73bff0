"""LoRA: what each row's adapter adds to a matrix's products."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llm.ops.context import TensorContext
from llm.ops.table import op
from llm.weights.specs import Matrix


class JoinedAdapters(NamedTuple):
    """The `adapters` of a matrix: the ranks of all adapters side by side, so shapes are static."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    owners: Tensor  # [rank]: the handle of the adapter that each rank belongs to.
    gains: Tensor | None  # [handle, outputs], if any adapter is DoRA. Handle 0 is no adapter.


@op
def adapt(context: TensorContext, x: Tensor, matrix: Matrix, products: Tensor) -> Tensor:
    """Takes the products of `x` and the matrix, with any bias. DoRA's gains spare that bias."""
    joined: JoinedAdapters = matrix.adapters
    down, up, owners, gains = joined
    handles = context.row_adapters
    shrunk = torch.where(handles[:, None] == owners, functional.linear(x, down), 0)
    adapted = products + functional.linear(shrunk, up)
    if gains is None:
        return adapted
    unbiased = adapted if matrix.data.bias is None else adapted - matrix.data.bias
    return (adapted + unbiased * (gains.index_select(0, handles) - 1)).to(x.dtype)
