"""Draws a token from each row of logits, in tensor code that never waits for the host."""

from typing import Literal

import torch
from torch import Tensor

from llm.step import NO_TOKEN

# How much work the rows need: top-k and top-p are found by sorting.
Effort = Literal["greedy", "random", "sorted"]


def draw_tokens(logits: Tensor, allowed: Tensor | None, settings: Tensor, effort: Effort) -> Tensor:
    """`settings` has each row's temperature, top-p, min-p, top-k and draw."""
    is_finite = logits.isfinite().all(-1)
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    tokens = logits.argmax(-1)
    if effort != "greedy":
        temperature, top_p, min_p, top_k, draw = settings.chunk(5, dim=1)
        is_greedy = temperature == 0
        below_best = logits - logits.amax(-1, keepdim=True)
        weights = (below_best / temperature.masked_fill(is_greedy, 1)).exp().nan_to_num(1)
        cut_off = min_p.maximum(_cut_off(weights, top_k, top_p)) if effort == "sorted" else min_p
        drawn = _draw_along(weights.masked_fill(weights < cut_off, 0), draw)
        tokens = tokens.where(is_greedy[:, 0], drawn)
    return tokens.masked_fill(~is_finite, NO_TOKEN).int()


def _cut_off(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = weights.sort(descending=True).values
    lowest = ranked.gather(1, top_k.long() - 1)
    mass = ranked.masked_fill(ranked < lowest, 0).cumsum(-1)
    needed = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    # Rounded sums stop growing before the smallest weights, which a top-p of 1 must keep.
    return lowest.maximum(ranked.gather(1, needed).masked_fill(top_p >= 1, 0))


def _draw_along(weights: Tensor, draw: Tensor) -> Tensor:
    """A card's running sums can rise over a zero, so a token's own weight is checked too."""
    mass = weights.cumsum(-1)
    mass = mass.masked_fill(weights == 0, 0)
    total = mass.amax(-1, keepdim=True)
    return ((mass > draw * total) | (mass == total)).int().argmax(-1)
