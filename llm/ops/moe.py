"""A mixture of experts: choosing each token's experts, and running them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llm.ops.activation import Activation
from llm.ops.context import TensorContext
from llm.ops.linear import activate
from llm.ops.rows import added, scaled
from llm.ops.table import dynamic_op, op
from llm.weights.specs import Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class ExpertGroups:
    """Limits a token to the experts of its `kept` best groups."""

    count: int
    kept: int
    ranked_by: int  # A group's score is the sum of this many of its best experts' scores.


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    experts: int
    active: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Vector | None = None  # Added to the scores to choose experts, but not to weigh them.
    groups: ExpertGroups | None = None
    is_normalized: bool = True  # The chosen scores are divided by their sum plus `epsilon`.
    epsilon: float = 0.0
    scale: float = 1.0
    expert_scales: Vector | None = None
    # The experts of this rank. They are then numbered from 0, and any other is `len(held)`.
    held: range | None = None


class Routing(NamedTuple):
    """Both are [token, rank]."""

    experts: Tensor
    weights: Tensor


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    up: Matrix
    down: Matrix
    activation: Activation
    weighs_inputs: bool = False  # Llama 4 weighs an expert's input instead of its output.


@op
def route(context: TensorContext, router_logits: Tensor, spec: RouterSpec) -> Routing:
    values = router_logits.float()
    scores = values.softmax(-1) if spec.scoring == "softmax" else values.sigmoid()
    # A sigmoid saturates, so without a bias or groups the logits themselves are ranked.
    ranks = scores + spec.bias.data if spec.bias else scores if spec.groups else values
    if groups := spec.groups:
        grouped = ranks.view(len(ranks), groups.count, spec.experts // groups.count)
        best = grouped.topk(groups.ranked_by).values.sum(-1).topk(groups.kept).indices
        penalties = ranks.new_full((len(ranks), groups.count), -torch.inf).scatter(1, best, 0)
        ranks = (grouped + penalties[..., None]).flatten(1)
    chosen = ranks.topk(spec.active).indices
    weights = scores.gather(1, chosen)
    if spec.is_normalized:
        weights = weights / (weights.sum(-1, keepdim=True) + spec.epsilon)
    if spec.expert_scales:
        weights = weights * spec.expert_scales.data.expand_as(scores).gather(1, chosen)
    if held := spec.held:
        is_held = (chosen >= held.start) & (chosen < held.stop)
        chosen, weights = torch.where(is_held, chosen - held.start, len(held)), weights * is_held
    return Routing(chosen, scaled(weights, spec.scale))


@dynamic_op
def experts(
    context: TensorContext,
    x: Tensor,
    routing: Routing,
    spec: ExpertsSpec,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Sums each token's chosen experts, with the router's weights. Another rank's add nothing."""
    total = x.new_zeros(len(x), spec.down.outputs, dtype=torch.float32)
    for expert in sorted(set(routing.experts.flatten().tolist()) - {spec.up.count}):
        tokens, ranks = torch.where(routing.experts == expert)
        weights = routing.weights[tokens, ranks, None]
        inputs = (x[tokens] * weights).to(x.dtype) if spec.weighs_inputs else x[tokens]
        hidden = activate(_multiply(inputs, spec.up, expert), spec.up, spec.activation)
        outputs = _multiply(hidden, spec.down, expert)
        total[tokens] += outputs if spec.weighs_inputs else outputs * weights
    return added(onto, scaled(total, scale).to(x.dtype))


def _multiply(x: Tensor, stack: Matrix, expert: int) -> Tensor:
    weight, bias = stack.data
    rows = slice(expert * stack.outputs, (expert + 1) * stack.outputs)
    return functional.linear(x, weight[rows], None if bias is None else bias[rows])
