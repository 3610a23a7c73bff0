"""Sampling in plain tensor code."""

import torch
from torch import Tensor

from llm.backends.base import NO_TOKEN


def sample_row(
    logits: Tensor,
    allowed: Tensor | None,
    temperature: float,
    top_p: float,
    min_p: float,
    top_k: int,
    draw: float,
) -> int:
    if not logits.isfinite().all():
        return NO_TOKEN
    if allowed is not None:
        logits = logits.where(allowed, -torch.inf)
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    ranked = weights.sort(descending=True).values
    ranked = ranked[ranked >= ranked[top_k - 1]]
    mass = ranked.cumsum(0)
    cut_off = max(float(ranked[torch.searchsorted(mass, top_p * mass[-1])]), min_p)
    kept = weights.where(weights >= cut_off, 0).cumsum(0)
    return int(torch.searchsorted(kept, draw * kept[-1], right=True))
