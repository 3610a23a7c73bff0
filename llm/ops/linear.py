"""The ops that multiply by a matrix."""

import torch
from torch import Tensor
from torch.nn import functional

from llm.ops.activation import Activation
from llm.ops.context import TensorContext
from llm.ops.rows import added, scaled
from llm.ops.table import op
from llm.weights.specs import Matrix


def activate(products: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
    if matrix.is_gated:
        return activation.apply_gated(*products.chunk(2, dim=-1))
    return activation.apply(products)


def as_logits(products: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    result = scaled(products.float(), scale)
    return (result / soft_cap).tanh() * soft_cap if soft_cap else result


@op
def linear(
    context: TensorContext,
    x: Tensor,
    matrix: Matrix,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    return added(onto, scaled(functional.linear(x, *matrix.data), scale))


@op
def activated_linear(
    context: TensorContext, x: Tensor, matrix: Matrix, activation: Activation
) -> Tensor:
    """The first half of an MLP. A gated matrix gives its activated gates times its ups."""
    return activate(functional.linear(x, *matrix.data), matrix, activation)


@op
def head_linear(context: TensorContext, x: Tensor, stack: Matrix, passed: int = 0) -> Tensor:
    """Multiplies each head by its own matrix. A head's first `passed` columns pass unchanged."""
    heads = x.reshape(len(x), stack.count, passed + stack.inputs)
    weights = stack.data.weight.view(stack.count, stack.outputs, stack.inputs)
    products = torch.bmm(heads[..., passed:].transpose(0, 1), weights.mT).transpose(0, 1)
    return (torch.cat([heads[..., :passed], products], dim=-1) if passed else products).flatten(1)


@op
def logits(
    context: TensorContext, x: Tensor, matrix: Matrix, scale: float, soft_cap: float | None
) -> Tensor:
    """The model's output, in float32."""
    return as_logits(functional.linear(x, *matrix.data), scale, soft_cap)
