"""Kernels for the ops whose definitions have dynamic shapes. Here no shape depends on a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_reduce as functional_all_reduce
from torch.nn import functional

from llm.backends.hpu.attention import GroupAttention
from llm.backends.hpu.device import fused_experts
from llm.ops.activation import Activation
from llm.ops.attention import AttentionSpec, attention, prepare_heads
from llm.ops.collective import all_reduce, gather_logits, pad_logits
from llm.ops.context import TensorContext, TokenInputs
from llm.ops.linear import activate
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.ops.rows import added, scaled
from llm.ops.table import OpTable
from llm.rank import Rank
from llm.weights.specs import Linear, Shard

KERNELS = OpTable(definitions="static")

# The bridge's GELU is the exact one, so it cannot stand in for the tanh form.
_FUSED_ACTIVATIONS = (Activation("silu"), Activation("gelu"))


class SplitStack(NamedTuple):
    """The `data` of a stack that the bridge's op multiplies by: a view of each expert's matrix."""

    matrices: tuple[Tensor, ...]


def fuse_if_possible(spec: ExpertsSpec) -> None:
    """Leaves experts to the bridge's op, which has gates, no biases and few activations."""
    stacks = (spec.up, spec.down)
    is_plain = all(isinstance(each.data, Linear) and each.data.bias is None for each in stacks)
    has_form = spec.up.is_gated and not spec.weighs_inputs
    if is_plain and has_form and spec.activation in _FUSED_ACTIVATIONS:
        for stack in stacks:
            stack.data = SplitStack(tuple(stack.data.weight.split(stack.outputs)))


class StaticContext(TensorContext):
    def __init__(
        self,
        kernels: OpTable,
        inputs: TokenInputs,
        attentions: list[GroupAttention],
        launch: Callable[[], None],
    ) -> None:
        super().__init__(kernels, inputs)
        self.attentions = attentions  # One for each cache group.
        self.launch = launch


@KERNELS.implements(attention)
def _attention(
    context: StaticContext,
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
) -> Tensor:
    queries, keys, values = prepare_heads(context, spec, queries, keys, values)
    group: GroupAttention = context.attentions[spec.state.data.group]
    if keys is not None:
        group.store(spec.state, keys, values)
    return group.attend(spec, queries, keys, values).flatten(1)


@KERNELS.implements(experts)
def _experts(
    context: StaticContext,
    x: Tensor,
    routing: Routing,
    spec: ExpertsSpec,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    if isinstance(spec.up.data, SplitStack):
        return added(onto, scaled(_chosen_experts(x, routing, spec), scale))
    # Every expert runs on every token, since how many tokens choose each one is data.
    tokens, count, up, down = len(x), spec.up.count, spec.up.data, spec.down.data
    unchosen = routing.weights.new_zeros(tokens, count + 1)  # The last is any other rank's.
    shares = unchosen.scatter(1, routing.experts, routing.weights)[:, :count].to(x.dtype)
    if spec.weighs_inputs:
        # Weighing the products equals weighing the input, as long as the bias comes afterwards.
        products = functional.linear(x, up.weight).view(tokens, count, -1) * shares[..., None]
        if up.bias is not None:
            products = products + up.bias.view(count, -1)
        shares = unchosen.scatter(1, routing.experts, 1.0)[:, :count].to(x.dtype)
    else:
        products = functional.linear(x, up.weight, up.bias).view(tokens, count, -1)
    hidden = activate(products, spec.up, spec.activation) * shares[..., None]
    downs = down.weight.view(count, spec.down.outputs, -1)
    total = torch.bmm(hidden.transpose(0, 1), downs.mT).sum(0)
    if down.bias is not None:
        total = total + shares @ down.bias.view(count, -1)
    return added(onto, scaled(total, scale))


def _chosen_experts(x: Tensor, routing: Routing, spec: ExpertsSpec) -> Tensor:
    # Run eagerly, the op needs distinct experts that it holds. So one of another rank, whose
    # number is `count`, gives way to one that the token has not chosen, with a weight of zero.
    count = spec.up.count
    unchosen = routing.weights.new_zeros(len(x), count + 1)
    is_chosen = unchosen.scatter(1, routing.experts, 1.0)[:, :count]
    chosen = is_chosen.topk(min(count, routing.experts.shape[1])).indices
    weights = unchosen.scatter(1, routing.experts, routing.weights).gather(1, chosen)
    return fused_experts(
        x,
        chosen,
        weights,
        ups=spec.up.data.matrices,
        downs=spec.down.data.matrices,
        activation=spec.activation.kind,
    )


@KERNELS.implements(all_reduce)
def _all_reduce(
    context: StaticContext, x: Tensor, rank: Rank, onto: Tensor | None = None
) -> Tensor:
    if torch.compiler.is_compiling():  # The bridge keeps the in-place form out of compiled code.
        group: Any = rank.group or torch.distributed.group.WORLD
        return added(onto, functional_all_reduce(x, "sum", group))
    context.launch()  # In lazy mode, a collective needs the operations before it launched.
    return all_reduce.definition(context, x, rank, onto)


@KERNELS.implements(gather_logits)
def _gather_logits(context: StaticContext, own: Tensor, shard: Shard) -> Tensor:
    padded = pad_logits(own, shard)
    context.launch()
    return gather_logits.definition(context, padded, shard)
