"""Adapters for the back ends written in torch: their weights, and the linear ops with them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from llm.backends.device import Device
from llm.ops.activation import Activation
from llm.ops.context import TensorContext
from llm.ops.linear import activate, activated_linear, as_logits, linear, logits
from llm.ops.lora import JoinedAdapters, adapt
from llm.ops.rows import added, logit_rows, scaled
from llm.ops.table import OpTable
from llm.step import AdapterWeights
from llm.weights.lora.updates import Update
from llm.weights.specs import Matrix


def join_adapters(
    adapters: Sequence[Iterable[Update]], device: Device, dtype: torch.dtype
) -> list[AdapterWeights]:
    """Sets the `adapters` of every matrix that any of them changes. Handles count from 1."""
    by_matrix: defaultdict[Matrix, dict[int, Update]] = defaultdict(dict)
    weights = []
    for handle, updates in enumerate(adapters, 1):
        values = 0
        for update in updates:
            down, up = update.down.to(dtype), update.up.to(dtype)
            by_matrix[update.matrix][handle] = update._replace(down=down, up=up)
            values += down.numel() + up.numel()
        weights.append(AdapterWeights(handle=handle, nbytes=values * dtype.itemsize))
    while by_matrix:
        matrix, own = by_matrix.popitem()
        matrix.adapters = _joined(own, len(adapters), device, dtype)
    return weights


def _joined(
    updates: dict[int, Update], count: int, device: Device, dtype: torch.dtype
) -> JoinedAdapters:
    up = torch.cat([update.up for update in updates.values()], dim=1)
    owners = [handle for handle, update in updates.items() for _ in update.down]
    gains = None
    if own := {handle: each.gains for handle, each in updates.items() if each.gains is not None}:
        rows = [own.get(handle, torch.ones(len(up))) for handle in range(count + 1)]
        gains = device.copy(torch.stack(rows), torch.float32)
    return JoinedAdapters(
        down=device.copy(torch.cat([update.down for update in updates.values()]), dtype),
        up=device.copy(up, dtype),
        owners=device.copy(torch.tensor(owners), torch.int32),
        gains=gains,
    )


def with_adapters(plain: OpTable) -> OpTable:
    """A copy of a back end's table, in which the linear ops apply each row's adapter."""
    kernels = deepcopy(plain)

    def products(context: TensorContext, x: Tensor, matrix: Matrix) -> Tensor:
        return adapt(context, x, matrix, plain.find(linear)(context, x, matrix))

    @kernels.implements(linear)
    def _linear(
        context: TensorContext,
        x: Tensor,
        matrix: Matrix,
        onto: Tensor | None = None,
        scale: float = 1.0,
    ) -> Any:
        if matrix.adapters is None:
            return plain.find(linear)(context, x, matrix, onto, scale)
        return added(onto, scaled(products(context, x, matrix), scale))

    @kernels.implements(activated_linear)
    def _activated_linear(
        context: TensorContext, x: Tensor, matrix: Matrix, activation: Activation
    ) -> Any:
        if matrix.adapters is None:
            return plain.find(activated_linear)(context, x, matrix, activation)
        return activate(products(context, x, matrix), matrix, activation)

    @kernels.implements(logits)
    def _logits(
        context: TensorContext, x: Tensor, matrix: Matrix, scale: float, soft_cap: float | None
    ) -> Any:
        if matrix.adapters is None:
            return plain.find(logits)(context, x, matrix, scale, soft_cap)
        return as_logits(products(context, x, matrix), scale, soft_cap)

    @kernels.implements(logit_rows)
    def _logit_rows(context: TensorContext, x: Tensor) -> Any:
        context.row_adapters = plain.find(logit_rows)(context, context.inputs.adapters)
        return plain.find(logit_rows)(context, x)

    return kernels
