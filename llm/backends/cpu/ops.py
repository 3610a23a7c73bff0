"""The `cpu` back end's table: each op as calls to the C kernels."""

import math
from typing import Any, NamedTuple, get_args

from llm.backends.cpu.collective import gather_columns, sum_rows
from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.lora import shrink
from llm.backends.cpu.packing import PackedMatrix
from llm.backends.cpu.workspace import Allocation, Buffer, RowSet
from llm.ops import activation, attention, conv, linear, moe, norm, pooling, rope, rows, scan
from llm.ops.activation import Activation, ActivationKind
from llm.ops.collective import all_reduce, embed_own, finish_rms_norm, gather_logits, mean_squares
from llm.ops.encoder_attention import EncoderAttentionSpec, encoder_attention
from llm.ops.positions import PositionSpec, add_positions
from llm.ops.table import OpTable
from llm.rank import Rank
from llm.step import NO_TOKEN, Floats
from llm.weights.pooling_config import PoolingMode
from llm.weights.specs import Matrix, Shard, Vector

KERNELS = OpTable(definitions="none")


def _address(vector: Vector | None) -> int | None:
    return vector.data.ctypes.data if vector else None


def _nonlinearity(context: KernelContext, function: Activation) -> Any:
    return context.structs.Nonlinearity(
        kind=get_args(ActivationKind).index(function.kind),
        slope=function.slope,
        limit=function.limit,
        up_offset=function.up_offset,
    )


@KERNELS.implements(rows.embed)
@KERNELS.implements(embed_own)
def _embed(context: KernelContext, table: Matrix, scale: float, first: int = 0) -> Buffer:
    output, address = context.floats(table.inputs, context.token_rows), table.data.address
    context.call("embed", step=context.step, table=address, output=output, scale=scale, first=first)
    return output


@KERNELS.implements(add_positions)
def _add_positions(context: KernelContext, x: Buffer, spec: PositionSpec) -> Buffer:
    x = context.as_floats(x)
    context.call(
        "add_positions",
        step=context.step,
        rows=x,
        table=_address(spec.table),
        types=_address(spec.types),
        second_starts=context.state.slots.second_starts.ctypes.data,
        padding_token=NO_TOKEN if spec.padding_token is None else spec.padding_token,
    )
    return x


@KERNELS.implements(pooling.pool)
def _pool(context: KernelContext, x: Buffer, mode: PoolingMode) -> Buffer:
    output = context.floats(x.width, context.logit_rows)
    number = get_args(PoolingMode).index(mode)
    context.call("pool", step=context.step, input=x, output=output, mode=number)
    return output


@KERNELS.implements(pooling.as_output)
def _as_output(context: KernelContext, x: Buffer) -> Floats:
    context.call("copy", input=x, output=context.view(context.state.logits, x.rows), scale=1)
    return context.state.logits


@KERNELS.implements(rows.logit_rows)
def _logit_rows(context: KernelContext, x: Buffer) -> Buffer:
    output = context.floats(x.width, context.logit_rows)
    context.call("logit_rows", step=context.step, input=x, output=output)
    return output


@KERNELS.implements(rows.columns)
def _columns(context: KernelContext, x: Buffer, start: int, end: int) -> Buffer:
    x = context.as_floats(x)
    struct = context.structs.Activation.from_buffer_copy(x.struct)
    struct.data, struct.width = struct.data + 4 * start, end - start
    return x._replace(struct=struct)


@KERNELS.implements(norm.rms_norm)
def _rms_norm(
    context: KernelContext, x: Buffer, spec: norm.Norm, onto: Buffer | None = None
) -> Buffer:
    output = onto or context.operands(x.width, x.rows)
    context.call(
        "rms_norm",
        input=x,
        output=output,
        weights=_address(spec.weight),
        epsilon=spec.epsilon,
        group=spec.group or x.width,
        adds_to_output=onto is not None,
    )
    return output


@KERNELS.implements(norm.layer_norm)
def _layer_norm(
    context: KernelContext, x: Buffer, spec: norm.LayerNorm, in_place: bool = False
) -> Buffer:
    x = context.as_floats(x)
    output = x if in_place else context.operands(x.width, x.rows)
    context.call(
        "layer_norm",
        input=x,
        output=output,
        weights=_address(spec.weight),
        biases=_address(spec.bias),
        epsilon=spec.epsilon,
    )
    return output


@KERNELS.implements(activation.gate)
def _gate(context: KernelContext, x: Buffer, gates: Buffer, function: Activation) -> Buffer:
    output, nonlinearity = context.operands(x.width, x.rows), _nonlinearity(context, function)
    context.call("gate", input=x, gates=gates, output=output, function=nonlinearity)
    return output


@KERNELS.implements(activation.rescale)
def _rescale(context: KernelContext, x: Buffer, factor: Vector) -> Buffer:
    context.call("copy", input=x, output=x, scale=factor.data.item())
    return x


def _matmul(
    context: KernelContext,
    kernel: str,
    x: Buffer,
    packed: PackedMatrix,
    output: Buffer,
    **options: Any,
) -> Buffer:
    x = context.as_operands(x)
    if packed.adapter_index is not None:
        options["adaptation"] = shrink(context, x, packed.adapter_index)
    if packed.has_integers:
        quantized = (context.coded if packed.coding else context.quantized)(x.width, x.rows)
        context.call("quantize", input=x, output=quantized, matrix=packed.address)
        x = quantized
    state = context.state
    context.call(
        kernel,
        input=x,
        output=output,
        matrix=packed.address,
        threads=state.step.threads,
        partials=state.partials.ctypes.data,
        partials_bytes=len(state.partials),
        slices_done=state.slices_done.ctypes.data,
        **options,
    )
    return output


@KERNELS.implements(linear.linear)
def _linear(
    context: KernelContext,
    x: Buffer,
    matrix: Matrix,
    onto: Buffer | None = None,
    scale: float = 1.0,
) -> Buffer:
    if isinstance(matrix.data, tuple):
        assert not onto, "only a matrix that starts a block has several parts"
        return _linear_in_pieces(context, x, matrix, scale)
    if onto:
        return _matmul(context, "add_linear", x, matrix.data, context.as_floats(onto), scale=scale)
    output = context.floats(matrix.outputs, x.rows)
    return _matmul(context, "linear", x, matrix.data, output, scale=scale)


def _linear_in_pieces(context: KernelContext, x: Buffer, matrix: Matrix, scale: float) -> Buffer:
    """A piece writes whole panels. What spills past its columns, the next one overwrites."""
    x, start = context.as_operands(x), 0
    output = context.floats(matrix.outputs + context.layout.panel, x.rows)
    for piece in matrix.data:
        columns = _columns(context, output, start, start + piece.outputs)
        _matmul(context, "linear", x, piece, columns, scale=scale)
        start += piece.outputs
    return _columns(context, output, 0, matrix.outputs)


@KERNELS.implements(linear.activated_linear)
def _activated_linear(
    context: KernelContext, x: Buffer, matrix: Matrix, function: Activation
) -> Buffer:
    if isinstance(packed := matrix.data, tuple):  # Its gates and its ups differ in form.
        both, width = _linear(context, x, matrix), matrix.outputs // 2
        gates, ups = (_columns(context, both, at, at + width) for at in (0, width))
        return _gate(context, ups, gates, function)
    kernel = "gated_linear" if matrix.is_gated else "activated_linear"
    output = context.operands(packed.outputs, x.rows)
    return _matmul(context, kernel, x, packed, output, function=_nonlinearity(context, function))


@KERNELS.implements(linear.head_linear)
def _head_linear(context: KernelContext, x: Buffer, stack: Matrix, passed: int = 0) -> Buffer:
    output = context.floats(stack.count * (passed + stack.outputs), x.rows)
    context.call(
        "head_linear",
        input=x,
        output=output,
        stack=stack.data.address,
        heads=stack.count,
        passed=passed,
    )
    return output


@KERNELS.implements(linear.logits)
def _logits(
    context: KernelContext, x: Buffer, matrix: Matrix, scale: float, soft_cap: float | None
) -> Floats:
    kernel, logits = "capped_linear" if soft_cap else "linear", context.state.logits
    output = _own_logits(context, x.rows, matrix.shard)
    _matmul(context, kernel, x, matrix.data, output, scale=scale, soft_cap=soft_cap or 0)
    return logits


def _own_logits(context: KernelContext, rows: RowSet, shard: Shard | None) -> Buffer:
    """A rank writes its logits where they lie among the whole."""
    whole = context.view(context.state.logits, rows)
    if not shard:
        return whole
    return _columns(context, whole, shard.first, shard.edges[shard.rank.index + 1])


@KERNELS.implements(gather_logits)
def _gather_logits(context: KernelContext, logits: Floats, shard: Shard) -> Floats:
    own, whole = (_own_logits(context, context.logit_rows, each) for each in (shard, None))
    gather_columns(context, own, whole, shard.rank, shard.edges)
    return logits


@KERNELS.implements(all_reduce)
def _all_reduce(
    context: KernelContext, x: Buffer, rank: Rank, onto: Buffer | None = None
) -> Buffer:
    return sum_rows(context, context.as_floats(x), rank, onto and context.as_floats(onto))


@KERNELS.implements(mean_squares)
def _mean_squares(context: KernelContext, x: Buffer, spec: norm.Norm) -> Buffer:
    assert spec.spread
    rank, ranks = spec.spread
    means = context.floats(rank.count // ranks, x.rows)
    context.call("mean_squares", input=x, means=means, group=rank.index // ranks, ranks=ranks)
    return means


@KERNELS.implements(finish_rms_norm)
def _finish_rms_norm(context: KernelContext, x: Buffer, spec: norm.Norm, means: Buffer) -> Buffer:
    assert spec.spread
    output = context.operands(x.width, x.rows)
    context.call(
        "finish_rms_norm",
        input=x,
        means=means,
        output=output,
        weights=_address(spec.weight),
        epsilon=spec.epsilon,
        group=spec.spread.rank.index // spec.spread.ranks,
    )
    return output


@KERNELS.implements(rope.rotation)
def _rotation(context: KernelContext, spec: rope.Rope) -> Buffer:
    output = context.floats(2 * spec.pairs, context.token_rows)
    context.call(
        "rotation",
        step=context.step,
        output=output,
        frequencies=_address(spec.frequencies),
        axes=_address(spec.axes),
        amplitude=spec.amplitude,
    )
    return output


@KERNELS.implements(attention.attention)
def _attention(
    context: KernelContext,
    spec: attention.AttentionSpec,
    queries: Buffer,
    keys: Buffer | None = None,
    values: Buffer | None = None,
) -> Buffer:
    def heads(x: Buffer | None, weights: Vector | None, is_rotated: bool) -> Any:
        struct = context.structs.Heads(norm=_address(weights), norm_epsilon=spec.norm_epsilon)
        struct.norm_width = len(weights.data) if weights else 0
        if x:
            struct.input = x.struct
        if spec.rope and is_rotated:
            struct.rotation = context.rotations[spec.rope].struct
            struct.rope_distance = spec.rope.distance
        return struct

    state, window, scaling = spec.state, spec.state.window, spec.query_scaling
    if keys:
        context.call(
            "write_cache",
            step=context.step,
            kv=state.data,
            keys=heads(keys, spec.key_norm, is_rotated=True),
            values=heads(values, spec.value_norm, is_rotated=False),
        )
    output = context.operands(spec.heads * state.value_dim, queries.rows)
    partials = context.state.partials
    arguments = {
        "partials": partials.ctypes.data,
        "partials_bytes": len(partials),
        "step": context.step,
        "kv": state.data,
        "queries": heads(queries, spec.query_norm, is_rotated=True),
        "output": output,
        "heads": spec.heads,
        "window": min(window.size, context.state.slots.max_model_len) if window else 0,
        "window_is_chunked": bool(window and window.is_chunked),
        "sees_whole_images": spec.sees_whole_images,
        "scale": spec.scale,
        "soft_cap": spec.soft_cap or 0,
        "sinks": _address(spec.sinks),
        "scaling_strength": scaling.strength if scaling else 0,
        "scaling_period": scaling.period if scaling else 0,
        "scaling_offset": scaling.offset if scaling else 0,
    }
    context.call("attention", **arguments)
    context.call("merge_attention", **arguments)
    return output


@KERNELS.implements(encoder_attention)
def _encoder_attention(
    context: KernelContext,
    spec: EncoderAttentionSpec,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
) -> Buffer:
    rotated = {}
    if spec.rope:
        rotation = context.rotations[spec.rope].struct
        rotated = {"rotation": rotation, "rope_distance": spec.rope.distance}
    output, bias = context.operands(queries.width, queries.rows), spec.distance_bias
    context.call(
        "encoder_attention",
        step=context.step,
        queries=context.structs.Heads(input=queries.struct, **rotated),
        keys=context.structs.Heads(input=keys.struct, **rotated),
        values=values,
        output=output,
        heads=spec.heads,
        head_dim=spec.head_dim,
        radius=min(queries.rows.capacity, math.inf if spec.radius is None else spec.radius),
        scale=spec.scale,
        distance_bias=_address(bias),
        distances=len(bias.data) // spec.heads if bias else 0,
    )
    return output


class _Routing(NamedTuple):
    fields: dict[str, int]  # Those of `Routing` in kernels/moe.c.
    sorted_rows: RowSet
    allocations: list[Allocation]


@KERNELS.implements(moe.route)
def _route(context: KernelContext, router_logits: Buffer, spec: moe.RouterSpec) -> _Routing:
    assignments, tile_rows = router_logits.rows.capacity * spec.active, context.layout.tile_rows
    held = spec.held or range(spec.experts)
    in_use = min(len(held), assignments)
    words = {
        "rows": assignments,
        "weights": assignments,
        "blocks": 3 * (in_use + assignments // tile_rows),
        "block_count": 1,
    }
    allocations = {name: context.workspace.allocate(4 * count) for name, count in words.items()}
    fields = {name: allocation.address for name, allocation in allocations.items()}
    fields |= {
        "experts": spec.experts,
        "active": spec.active,
        "first_held": held.start,
        "end_held": held.stop,
        "token_count": router_logits.rows.count_address,
    }
    groups = spec.groups
    context.call(
        "moe_topk",
        routing=context.structs.Routing(**fields),
        logits=context.as_floats(router_logits),
        bias=_address(spec.bias),
        expert_scales=_address(spec.expert_scales),
        is_sigmoid=spec.scoring == "sigmoid",
        is_normalized=spec.is_normalized,
        groups=groups.count if groups else 0,
        kept_groups=groups.kept if groups else 0,
        groups_ranked_by=groups.ranked_by if groups else 0,
        epsilon=spec.epsilon,
        scale=spec.scale,
    )
    context.call("moe_sort", **fields)
    capacity = assignments + in_use * (tile_rows - 1)  # Each expert's rows start a new tile.
    sorted_rows = RowSet(capacity, fields["block_count"], fields["blocks"])
    return _Routing(fields, sorted_rows, list(allocations.values()))


@KERNELS.implements(moe.experts)
def _experts(
    context: KernelContext,
    x: Buffer,
    routing: _Routing,
    spec: moe.ExpertsSpec,
    onto: Buffer | None = None,
    scale: float = 1.0,
) -> Buffer:
    struct, inputs = (
        context.structs.Routing(**routing.fields),
        context.operands(x.width, routing.sorted_rows),
    )
    context.call(
        "moe_scatter", routing=struct, tokens=x, sorted=inputs, is_weighted=spec.weighs_inputs
    )
    results = _linear(
        context, _activated_linear(context, inputs, spec.up, spec.activation), spec.down
    )
    output = context.as_floats(onto) if onto else context.floats(results.width, x.rows)
    context.call(
        "moe_gather",
        routing=struct,
        tokens=output,
        sorted=results,
        is_weighted=not spec.weighs_inputs,
        adds_to_tokens=onto is not None,
        scale=scale,
    )
    return output


@KERNELS.implements(conv.causal_conv)
def _causal_conv(context: KernelContext, x: Buffer, spec: conv.ConvSpec) -> Buffer:
    x, output = context.as_floats(x), context.floats(x.width, x.rows)
    context.call(
        "causal_conv",
        step=context.step,
        state=spec.state.data,
        input=x,
        output=output,
        weights=_address(spec.weight),
        bias=_address(spec.bias),
        taps=spec.taps,
        function=_nonlinearity(context, spec.activation),
    )
    return output


@KERNELS.implements(scan.gated_delta_rule)
def _gated_delta_rule(context: KernelContext, spec: scan.ScanSpec, *inputs: Buffer) -> Buffer:
    *shared, betas = inputs
    return _scan(context, "gated_delta_rule", spec, *shared, betas=betas)


@KERNELS.implements(scan.mamba2_scan)
def _mamba2_scan(context: KernelContext, spec: scan.ScanSpec, *inputs: Any) -> Buffer:
    *shared, skip = inputs
    return _scan(context, "mamba2_scan", spec, *shared, skip=_address(skip))


def _scan(
    context: KernelContext,
    kernel: str,
    spec: scan.ScanSpec,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    steps: Buffer,
    **own: Any,
) -> Buffer:
    output = context.floats(values.width, values.rows)
    context.call(
        kernel,
        step=context.step,
        state=spec.state.data,
        queries=queries,
        keys=keys,
        values=values,
        steps=steps,
        output=output,
        decay_rates=_address(spec.decay_rates),
        step_bias=_address(spec.step_bias),
        lowest_step=spec.step_limits[0],
        highest_step=spec.step_limits[1],
        heads=spec.heads,
        key_heads=spec.key_heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        **own,
    )
    return output
