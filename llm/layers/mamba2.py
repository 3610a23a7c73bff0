"""Mamba-2, a selective state space."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import SILU, gate
from llm.ops.collective import rms_norm_across_ranks
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import linear
from llm.ops.norm import Norm
from llm.ops.rows import split
from llm.ops.scan import ScanSpec, mamba2_scan
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    input: Matrix  # Gives the output gates, the values (x), the keys (B) and the queries (C).
    steps: Matrix  # Gives each head's step (dt). An error here lasts, so it is not quantized.
    conv: ConvSpec
    scan: ScanSpec
    skip: Vector
    norm: Norm
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        scan = self.scan
        key_width, value_width = scan.key_heads * scan.key_dim, scan.heads * scan.value_dim
        steps = linear(context, x, self.steps)
        projected = linear(context, x, self.input)
        gates, x = split(context, projected, value_width, value_width + 2 * key_width)
        x = causal_conv(context, x, self.conv)
        values, keys, queries = split(context, x, value_width, key_width, key_width)
        x = mamba2_scan(context, scan, queries, keys, values, steps, self.skip)
        x = rms_norm_across_ranks(context, gate(context, x, gates, SILU), self.norm)
        return linear(context, x, self.output, onto, scale)
