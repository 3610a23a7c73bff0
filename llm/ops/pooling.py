"""The ops that turn an input's rows into its one vector."""

import torch
from torch import Tensor

from llm.ops.context import EagerContext, TensorContext
from llm.ops.table import dynamic_op, op
from llm.weights.pooling_config import PoolingMode


@dynamic_op
def pool(context: EagerContext, x: Tensor, mode: PoolingMode) -> Tensor:
    """One row for each chunk. Every chunk is a whole input, and asks for one row of logits."""
    return torch.stack([_pooled(x[rows], mode) for _, rows in context.chunk_rows()])


@op
def as_output(context: TensorContext, x: Tensor) -> Tensor:
    """Returns the rows in the place of logits, in float32."""
    return x.float()


def _pooled(rows: Tensor, mode: PoolingMode) -> Tensor:
    match mode:
        case "cls":
            return rows[0]
        case "mean":
            return rows.mean(0)
        case "max":
            return rows.amax(0)
        case "lasttoken":
            return rows[-1]
