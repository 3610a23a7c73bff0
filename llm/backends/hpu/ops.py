"""Kernels for the ops whose definitions have dynamic shapes. Here no shape depends on a value."""

import torch
from torch import Tensor
from torch.nn import functional

from llm.backends.hpu.attention import GroupAttention
from llm.ops.attention import AttentionSpec, attention, prepare_heads
from llm.ops.context import TensorContext, TokenInputs
from llm.ops.linear import activate
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.ops.rows import added, scaled
from llm.ops.table import OpTable

KERNELS = OpTable(definitions="static")


class StaticContext(TensorContext):
    def __init__(
        self, kernels: OpTable, inputs: TokenInputs, attentions: list[GroupAttention]
    ) -> None:
        super().__init__(kernels, inputs)
        self.attentions = attentions  # One for each cache group.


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
    """Runs every expert on every token, since how many tokens choose each one is data."""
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
