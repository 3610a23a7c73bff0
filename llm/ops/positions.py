"""Learned embeddings of positions and token types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.ops.context import EagerContext
from llm.ops.table import dynamic_op
from llm.weights.specs import Vector


@dataclass(frozen=True, kw_only=True)
class PositionSpec:
    table: Vector  # [position, hidden]
    types: Vector | None = None  # [type, hidden]. The second text of a pair has type 1.
    # RoBERTa's numbering: positions start after this token's id. The token itself has the
    # position of its id, and is not counted.
    padding_token: int | None = None

    @property
    def positions(self) -> int:
        """How many tokens it can number."""
        return self.table.shape[0] - (0 if self.padding_token is None else self.padding_token + 1)


@dynamic_op
def add_positions(context: EagerContext, x: Tensor, spec: PositionSpec) -> Tensor:
    """Adds each token's position and type to its embedding, and may overwrite `x`."""
    results = []
    for chunk, rows in context.chunk_rows():
        positions = context.inputs.positions[rows]
        is_second = positions >= int(context.second_starts[chunk.slot])
        if spec.padding_token is not None:
            is_counted = context.inputs.tokens[rows] != spec.padding_token
            positions = is_counted.cumsum(0) * is_counted + spec.padding_token
        result = x[rows] + spec.table.data.view(spec.table.shape)[positions]
        if spec.types:
            result += spec.types.data.view(spec.types.shape)[is_second.long()]
        results.append(result)
    return torch.cat(results).to(x.dtype)
