"""Multi-head and grouped-query attention."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from llm.ops.activation import SIGMOID, gate
from llm.ops.attention import AttentionSpec, attention
from llm.ops.collective import rms_norm_across_ranks
from llm.ops.linear import linear
from llm.ops.norm import Norm
from llm.ops.rows import split
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix

Projection = Literal["queries", "keys", "values", "gates"]


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Without keys, it reads an earlier layer's cache. Without values, the keys serve as both."""

    spec: AttentionSpec
    input: Matrix
    projections: tuple[Projection, ...] = ("queries", "keys", "values")  # What `input` gives.
    output: Matrix
    # These span all heads at once, unlike the norms in `spec`.
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        parts = split(context, linear(context, x, self.input), *map(self._width, self.projections))
        given = dict(zip(self.projections, parts, strict=True))
        if self.query_norm:
            given["queries"] = rms_norm_across_ranks(context, given["queries"], self.query_norm)
        if self.key_norm:
            given["keys"] = rms_norm_across_ranks(context, given["keys"], self.key_norm)
        keys = given.get("keys")
        x = attention(context, self.spec, given["queries"], keys, given.get("values", keys))
        if "gates" in given:
            x = gate(context, x, given["gates"], SIGMOID)
        return linear(context, x, self.output, onto, scale)

    def _width(self, projection: Projection) -> int:
        state = self.spec.state
        heads = self.spec.heads if projection in ("queries", "gates") else state.kv_heads
        return heads * (state.key_dim if projection in ("queries", "keys") else state.value_dim)
