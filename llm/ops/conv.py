"""A short causal convolution over each channel, whose state is its last few inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.cache.specs import RecurrentState
from llm.ops.activation import Activation
from llm.ops.context import EagerContext
from llm.ops.table import dynamic_op
from llm.weights.specs import Vector


@dataclass(frozen=True, kw_only=True)
class ConvSpec:
    taps: int
    weight: Vector  # [tap, channel], the oldest input's tap first.
    bias: Vector | None
    activation: Activation
    state: RecurrentState  # A piece for each of the last `taps - 1` inputs, the oldest first.


@dynamic_op
def causal_conv(context: EagerContext, x: Tensor, spec: ConvSpec) -> Tensor:
    weights, stored, results = spec.weight.data.view(spec.taps, -1), spec.state.data, []
    for (chunk, rows), states in zip(context.chunk_rows(), context.states, strict=True):
        inputs = torch.cat([stored.read(states.source), x[rows].float()])
        sums = (inputs.unfold(0, spec.taps, 1) * weights.T).sum(-1)
        results.append(spec.activation.apply(sums + (spec.bias.data if spec.bias else 0)))
        for position, pages in states.targets.items():
            stored.write(pages, inputs[position - chunk.start :][: spec.taps - 1])
    return torch.cat(results).to(x.dtype)
