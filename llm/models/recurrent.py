"""Builds the recurrent blocks' parts from the tensors that their checkpoints share."""

import math
from collections.abc import Sequence

import torch

from llm.cache.specs import RecurrentState
from llm.errors import LoadError
from llm.layers.mamba2 import Mamba2
from llm.models.builder import Builder
from llm.ops.activation import Activation
from llm.ops.conv import ConvSpec
from llm.ops.norm import Norm
from llm.ops.scan import ScanSpec
from llm.weights.specs import Vector, joined, linear_matrix, linear_part


def conv_spec(
    name: str, channels: int, taps: int, activation: Activation, has_bias: bool = False
) -> ConvSpec:
    """From a depthwise `torch.nn.Conv1d`."""
    if taps < 2:
        raise LoadError(f"a convolution of {taps} taps is not supported: it needs at least 2")
    return ConvSpec(
        taps=taps,
        weight=Vector(
            name=f"{name}.weight", shape=(channels, 1, taps), transform=lambda w: w[:, 0].T
        ),
        bias=Vector(name=f"{name}.bias", shape=(channels,)) if has_bias else None,
        activation=activation,
        state=RecurrentState(pieces=taps - 1, piece_floats=channels),
    )


def scan_spec(
    name: str,
    *,
    heads: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    step_limits: Sequence[float] | None = None,
) -> ScanSpec:
    """From a module that holds `A_log` and `dt_bias`."""
    if heads % key_heads:
        raise LoadError(f"{heads} recurrent heads cannot share {key_heads} keys")
    lowest, highest = step_limits or (0.0, math.inf)
    return ScanSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_rates=Vector(name=f"{name}.A_log", shape=(heads,), transform=torch.exp),
        step_bias=Vector(name=f"{name}.dt_bias", shape=(heads,)),
        step_limits=(lowest, highest),
        state=RecurrentState(pieces=heads, piece_floats=key_dim * value_dim),
    )


def mamba2_block(
    build: Builder,
    name: str,
    *,
    heads: int,
    head_dim: int,
    groups: int,
    state_size: int,
    taps: int,
    has_conv_bias: bool,
    conv_activation: Activation,
    step_limits: Sequence[float] | None,
) -> Mamba2:
    width = heads * head_dim
    channels = width + 2 * groups * state_size
    outputs = width + channels + heads
    rows, step_rows = torch.split(torch.arange(outputs), [outputs - heads, heads])
    return Mamba2(
        input=joined(linear_part(f"{name}.in_proj", outputs, build.hidden, rows)),
        steps=joined(
            linear_part(f"{name}.in_proj", outputs, build.hidden, step_rows), role="precise"
        ),
        conv=conv_spec(f"{name}.conv1d", channels, taps, conv_activation, has_conv_bias),
        scan=scan_spec(
            name,
            heads=heads,
            key_heads=groups,
            key_dim=state_size,
            value_dim=head_dim,
            step_limits=step_limits,
        ),
        skip=Vector(name=f"{name}.D", shape=(heads,)),
        norm=Norm(build.norm_weight(f"{name}.norm", width), build.epsilon, width // groups),
        output=linear_matrix(f"{name}.out_proj", build.hidden, width),
    )
