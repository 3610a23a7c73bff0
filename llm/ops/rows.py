"""The ops that look rows up, or pick some rows or columns."""

from itertools import accumulate, pairwise

from torch import Tensor

from llm.ops.context import TensorContext
from llm.ops.table import ForwardContext, op
from llm.weights.specs import Matrix


def scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def added(onto: Tensor | None, values: Tensor) -> Tensor:
    return values if onto is None else onto + values


@op
def embed(context: TensorContext, table: Matrix, scale: float) -> Tensor:
    return scaled(table.data.weight.index_select(0, context.inputs.tokens), scale)


@op
def logit_rows(context: TensorContext, x: Tensor) -> Tensor:
    """Keeps only the rows whose logits the chunks ask for."""
    return x.index_select(0, context.inputs.logit_rows)


@op
def columns(context: TensorContext, x: Tensor, start: int, end: int) -> Tensor:
    """A view of some columns of a linear op's or a convolution's result."""
    return x[:, start:end]


def split(context: ForwardContext, x: Tensor, *widths: int) -> list[Tensor]:
    return [columns(context, x, *edges) for edges in pairwise(accumulate(widths, initial=0))]
