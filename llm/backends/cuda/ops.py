"""The `cuda` back end's op table. A static op that is not here runs its torch definition."""

from torch import Tensor

from llm.backends.cuda.inputs import CudaContext
from llm.backends.cuda.kernels.attention import attend
from llm.backends.cuda.kernels.experts import (
    Assignments,
    multiply_assignments,
    sort_assignments,
    sum_assignments,
)
from llm.backends.cuda.kernels.heads import prepare_and_cache
from llm.backends.cuda.kernels.quantized import look_up, multiply, multiply_by_experts
from llm.backends.cuda.kernels.recurrent import convolve, scan
from llm.backends.cuda.kernels.rowwise import activate, normalize
from llm.backends.cuda.panels import PackedLinear
from llm.ops.activation import Activation, gate
from llm.ops.attention import AttentionSpec, attention
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import activated_linear, as_logits, linear, logits
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.ops.norm import Norm, rms_norm
from llm.ops.rows import embed, scaled
from llm.ops.scan import ScanSpec, gated_delta_rule, mamba2_scan
from llm.ops.table import OpTable
from llm.weights.specs import Matrix, Vector

KERNELS = OpTable(definitions="static")


@KERNELS.implements(embed)
def _embed(context: CudaContext, table: Matrix, scale: float) -> Tensor:
    if isinstance(table.data, PackedLinear):
        return scaled(look_up(table, context.inputs.tokens), scale)
    return embed.definition(context, table, scale)


@KERNELS.implements(rms_norm)
def _rms_norm(context: CudaContext, x: Tensor, norm: Norm, onto: Tensor | None = None) -> Tensor:
    return normalize(x, norm, onto)


@KERNELS.implements(linear)
def _linear(
    context: CudaContext, x: Tensor, matrix: Matrix, onto: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """cuBLAS adds to the residual stream as it multiplies."""
    if isinstance(matrix.data, PackedLinear):
        return multiply(x, matrix, onto, scale)
    if onto is None:
        return linear.definition(context, x, matrix, None, scale)
    weight, bias = matrix.data
    if bias is not None:
        onto.add_(bias, alpha=scale)
    return onto.addmm_(x, weight.T, alpha=scale)


@KERNELS.implements(activated_linear)
def _activated_linear(
    context: CudaContext, x: Tensor, matrix: Matrix, activation: Activation
) -> Tensor:
    return _activate_products(_linear(context, x, matrix), matrix, activation)


@KERNELS.implements(logits)
def _logits(
    context: CudaContext, x: Tensor, matrix: Matrix, scale: float, soft_cap: float | None
) -> Tensor:
    return as_logits(_linear(context, x, matrix), scale, soft_cap)


@KERNELS.implements(gate)
def _gate(context: CudaContext, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    return activate(gates.expand_as(x), x, activation)


@KERNELS.implements(attention)
def _attention(
    context: CudaContext,
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
) -> Tensor:
    rotations = context.rotations[spec.rope] if spec.rope else None
    queries = prepare_and_cache(context.batch, spec, rotations, queries, keys, values)
    return attend(context.batch, spec, queries)


@KERNELS.implements(experts)
def _experts(
    context: CudaContext,
    x: Tensor,
    routing: Routing,
    spec: ExpertsSpec,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    assignments = sort_assignments(routing.experts.flatten(), spec.up.count)
    weights = routing.weights.contiguous()
    products = _multiply_stack(x, spec.up, assignments, weights if spec.weighs_inputs else None)
    hidden = _activate_products(products, spec.up, spec.activation)
    outputs = _multiply_stack(hidden, spec.down, assignments).view(*weights.shape, -1)
    factors = None if spec.weighs_inputs else weights
    return sum_assignments(outputs, factors, onto, scale, x.dtype, assignments)


@KERNELS.implements(causal_conv)
def _causal_conv(context: CudaContext, x: Tensor, spec: ConvSpec) -> Tensor:
    return convolve(context.batch, spec, x)


@KERNELS.implements(gated_delta_rule)
def _gated_delta_rule(
    context: CudaContext,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    betas: Tensor,
) -> Tensor:
    return scan(context.batch, spec, queries, keys, values, steps, betas=betas)


@KERNELS.implements(mamba2_scan)
def _mamba2_scan(
    context: CudaContext,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    skip: Vector,
) -> Tensor:
    return scan(context.batch, spec, queries, keys, values, steps, skip=skip.data)


def _multiply_stack(
    inputs: Tensor, stack: Matrix, assignments: Assignments, factors: Tensor | None = None
) -> Tensor:
    kernel = multiply_by_experts if isinstance(stack.data, PackedLinear) else multiply_assignments
    return kernel(inputs, stack, assignments, factors)


def _activate_products(products: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
    gates, ups = products.chunk(2, dim=1) if matrix.is_gated else (products, None)
    return activate(gates, ups, activation)
