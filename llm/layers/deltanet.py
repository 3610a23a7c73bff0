"""Gated DeltaNet, a linear attention."""

from dataclasses import dataclass

from torch import Tensor

from llm.ops.activation import SILU, gate
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import linear
from llm.ops.norm import Norm, rms_norm
from llm.ops.rows import split
from llm.ops.scan import ScanSpec, gated_delta_rule
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    input: Matrix  # Gives the queries, the keys, the values and the output gates.
    # Gives each head's beta, then each head's step. An error here lasts, so it is not quantized.
    controls: Matrix
    conv: ConvSpec
    scan: ScanSpec
    norm: Norm
    output: Matrix

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        scan = self.scan
        key_width, value_width = scan.key_heads * scan.key_dim, scan.heads * scan.value_dim
        betas, steps = split(context, linear(context, x, self.controls), scan.heads, scan.heads)
        projected = linear(context, x, self.input)
        x, gates = split(context, projected, 2 * key_width + value_width, value_width)
        x = causal_conv(context, x, self.conv)
        queries, keys, values = split(context, x, key_width, key_width, value_width)
        x = gated_delta_rule(context, scan, queries, keys, values, steps, betas)
        x = gate(context, rms_norm(context, x, self.norm), gates, SILU)
        return linear(context, x, self.output, onto, scale)
