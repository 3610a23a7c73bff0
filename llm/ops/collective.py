"""The ops of a model that is shared among ranks. All ranks call the same ones, in one order."""

from copy import copy
from itertools import pairwise

import torch
from torch import Tensor, distributed

from llm.ops.context import TensorContext
from llm.ops.norm import Norm, rms_norm
from llm.ops.rows import added, embed
from llm.ops.table import ForwardContext, op
from llm.rank import Rank
from llm.weights.specs import Matrix, Shard


@op
def all_reduce(context: TensorContext, x: Tensor, rank: Rank, onto: Tensor | None = None) -> Tensor:
    """The sum of every rank's `x`, which it may overwrite. All ranks get the same bits."""
    distributed.all_reduce(x := x.contiguous(), group=rank.group)
    return added(onto, x)


@op
def gather_logits(context: TensorContext, own: Tensor, shard: Shard) -> Tensor:
    """Puts every rank's logits side by side."""
    widths, padded = _widths(shard), pad_logits(own, shard)
    gathered = [padded.new_empty(padded.shape) for _ in widths]
    distributed.all_gather(gathered, padded, group=shard.rank.group)
    return torch.cat([each[:, :width] for each, width in zip(gathered, widths, strict=True)], dim=1)


@op
def embed_own(context: TensorContext, table: Matrix, scale: float, first: int) -> Tensor:
    """Looks tokens up in a table that starts at token `first`. Those that it lacks give zeros."""
    rows, own = context.inputs.tokens - first, copy(context)
    own.inputs = context.inputs._replace(tokens=rows.clamp(0, table.outputs - 1))
    return torch.where((own.inputs.tokens == rows)[:, None], embed(own, table, scale), 0)


@op
def mean_squares(context: TensorContext, x: Tensor, norm: Norm) -> Tensor:
    """In float32, with a column for each group of ranks: this rank's term of its group's mean."""
    assert norm.spread
    rank, ranks = norm.spread
    group, groups = rank.index // ranks, rank.count // ranks
    term = x.float().square().mean(-1, keepdim=True) / ranks
    return _between_zeros(group, term, groups - 1 - group)


@op
def finish_rms_norm(context: TensorContext, x: Tensor, norm: Norm, means: Tensor) -> Tensor:
    """`means` is the sum of all ranks' `mean_squares`."""
    assert norm.spread
    group = norm.spread.rank.index // norm.spread.ranks
    factors = (means[:, group, None] + norm.epsilon).rsqrt()
    result: Tensor = (x.float() * factors * norm.weight.data).to(x.dtype)
    return result


def embed_across_ranks(context: ForwardContext, table: Matrix, scale: float) -> Tensor:
    """`embed`, for a table whose rows may be spread over the ranks."""
    if not (shard := table.shard):
        return embed(context, table, scale)
    return all_reduce(context, embed_own(context, table, scale, shard.first), shard.rank)


def rms_norm_across_ranks(context: ForwardContext, x: Tensor, norm: Norm) -> Tensor:
    """`rms_norm`, for columns that may be spread over the ranks."""
    if not norm.spread:
        return rms_norm(context, x, norm)
    means = all_reduce(context, mean_squares(context, x, norm), norm.spread.rank)
    return finish_rms_norm(context, x, norm, means)


def pad_logits(own: Tensor, shard: Shard) -> Tensor:
    """A collective takes tensors of one size from all ranks."""
    return _between_zeros(0, own, max(_widths(shard)) - own.shape[1])


def _widths(shard: Shard) -> list[int]:
    return [end - start for start, end in pairwise(shard.edges)]


def _between_zeros(before: int, x: Tensor, after: int) -> Tensor:
    if not (before or after):
        return x
    return torch.cat([x.new_zeros(len(x), before), x, x.new_zeros(len(x), after)], dim=1)
