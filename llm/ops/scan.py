"""The recurrences of gated DeltaNet and Mamba-2, token by token.

Each head keeps a matrix of [key_dim, value_dim]. For each token the matrix decays, gains the outer
product of a key and an update, and is read with a query.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm.cache.specs import RecurrentState
from llm.ops.context import EagerContext
from llm.ops.table import dynamic_op
from llm.weights.specs import Vector

L2_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class ScanSpec:
    """A token's time step is softplus(step + step_bias), and its decay exp(-rate * time step)."""

    heads: int
    key_heads: int  # Consecutive heads share one query and one key.
    key_dim: int
    value_dim: int
    decay_rates: Vector
    step_bias: Vector
    step_limits: tuple[float, float] = (0.0, math.inf)
    state: RecurrentState  # A piece for each head.


@dynamic_op
def gated_delta_rule(
    context: EagerContext,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    betas: Tensor,
) -> Tensor:
    """Moves what the state holds for each key towards its value, by sigmoid(beta)."""
    q, k = (_unit_length(_key_heads(spec, each)) for each in (queries, keys))
    v, strengths = _value_heads(spec, values), betas.float().sigmoid()[..., None]

    def update(token: int, state: Tensor) -> Tensor:
        return (v[token] - _read(state, k[token])) * strengths[token]

    outputs = _scan(context, spec, q * spec.key_dim**-0.5, k, _time_steps(spec, steps), update)
    return outputs.flatten(1).to(values.dtype)


@dynamic_op
def mamba2_scan(
    context: EagerContext,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    skip: Vector,
) -> Tensor:
    """Adds each value times its time step. The queries, keys and skip are Mamba's C, B and D."""
    q, k, v = _key_heads(spec, queries), _key_heads(spec, keys), _value_heads(spec, values)
    time_steps = _time_steps(spec, steps)
    updates = v * time_steps[..., None]
    outputs = _scan(context, spec, q, k, time_steps, lambda token, state: updates[token])
    result: Tensor = outputs + v * skip.data[:, None]
    return result.flatten(1).to(values.dtype)


def _scan(
    context: EagerContext,
    spec: ScanSpec,
    queries: Tensor,
    keys: Tensor,
    time_steps: Tensor,
    update: Callable[[int, Tensor], Tensor],
) -> Tensor:
    decays = (-spec.decay_rates.data * time_steps).exp()[..., None, None]
    stored, outputs = spec.state.data, []
    for (chunk, rows), states in zip(context.chunk_rows(), context.states, strict=True):
        state = stored.read(states.source).view(spec.heads, spec.key_dim, spec.value_dim)
        for position, token in enumerate(range(rows.start, rows.stop), chunk.start + 1):
            state = state * decays[token]
            state = state + keys[token][..., None] * update(token, state)[:, None]
            outputs.append(_read(state, queries[token]))
            if position in states.targets:
                stored.write(states.targets[position], state)
    return torch.stack(outputs)


def _read(state: Tensor, keys: Tensor) -> Tensor:
    return (keys[:, None] @ state)[:, 0]


def _time_steps(spec: ScanSpec, steps: Tensor) -> Tensor:
    result: Tensor = functional.softplus(steps.float() + spec.step_bias.data)
    return result.clamp(*spec.step_limits)


def _key_heads(spec: ScanSpec, x: Tensor) -> Tensor:
    heads = x.float().reshape(len(x), spec.key_heads, spec.key_dim)
    return heads.repeat_interleave(spec.heads // spec.key_heads, dim=1)


def _value_heads(spec: ScanSpec, x: Tensor) -> Tensor:
    return x.float().reshape(len(x), spec.heads, spec.value_dim)


def _unit_length(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
