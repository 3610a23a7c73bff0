"""Turns a model into one rank's part of it, before any weight is read.

Every rank holds the whole residual stream. A block's first matrices are cut by their outputs and
its last by its inputs, so the ranks' results add up to the block's: one reduction for each block.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.cache.specs import KvState, RecurrentState
from llm.errors import LoadError
from llm.layers.attention import Attention
from llm.layers.block import Block, Branches, Rescale, Residual, Stage
from llm.layers.decoder import Decoder
from llm.layers.deltanet import GatedDeltaNet
from llm.layers.mamba2 import Mamba2
from llm.layers.mla import LatentAttention
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from llm.layers.short_conv import ShortConv
from llm.ops.collective import all_reduce
from llm.ops.conv import ConvSpec
from llm.ops.norm import Norm, Spread
from llm.ops.scan import ScanSpec
from llm.ops.table import ForwardContext
from llm.rank import Rank
from llm.weights.quantized import BLOCK_SIZES
from llm.weights.specs import Matrix, Shard, Vector

# A refusal lists the sizes that fit, up to this one.
_MOST_RANKS = 64
# The CPU's kernels write logits in panels of at most this many, so a rank's start at a panel.
_VOCABULARY_UNIT = 32
# With this many blocks for each rank, one more on some ranks is better than cutting a block.
_BLOCKS_FOR_UNEVEN_SHARES = 16


@dataclass(frozen=True)
class Summed:
    """A block of which each rank has a part."""

    block: Block
    rank: Rank

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return all_reduce(context, self.block.forward(context, x, None, scale), self.rank, onto)


def shard_decoder(decoder: Decoder, rank: Rank) -> Decoder:
    """All ranks' parts have the same state specs, and none is larger than the first rank's."""
    try:
        return _Sharder(rank).decoder(decoder)
    except _IndivisibleError as error:
        sizes = [1]
        for count in range(2, _MOST_RANKS + 1):
            with suppress(_IndivisibleError):
                _Sharder(Rank(0, count)).decoder(decoder)
                sizes.append(count)
        raise LoadError(
            f"tensor-parallel-size {rank.count} does not divide this model's {error}; "
            f"the sizes that fit are {', '.join(map(str, sizes))}"
        ) from None


class _IndivisibleError(Exception):
    """Its message names what cannot be shared."""


class _Section(NamedTuple):
    """Neighbouring rows or columns: `items` equal ones, such as heads, of which some are `own`."""

    own: range
    items: int
    width: int = 1

    @property
    def own_width(self) -> int:
        return len(self.own) * self.width

    def times(self, width: int) -> "_Section":
        return self._replace(width=width)


def _whole(width: int) -> _Section:
    return _Section(range(width), width)


def _indices(*sections: _Section) -> Tensor:
    firsts = accumulate((each.items * each.width for each in sections), initial=0)
    return torch.cat(
        [
            torch.arange(each.own_width) + first + each.own.start * each.width
            for each, first in zip(sections, firsts, strict=False)
        ]
    )


def _vector(vector: Vector, *sections: _Section) -> Vector:
    indices, transform = _indices(*sections), vector.transform or (lambda values: values)
    return replace(vector, transform=lambda values: transform(values)[..., indices])


class _Sharder:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._kv_states: dict[KvState, KvState] = {}  # Layers that shared one still do.

    def decoder(self, decoder: Decoder) -> Decoder:
        return replace(
            decoder,
            rank=self._rank,
            layers=tuple(tuple(map(self._stage, layer)) for layer in decoder.layers),
            embedding=self._vocabulary(decoder.embedding),
            head=self._vocabulary(decoder.head),
        )

    def _stage(self, stage: Stage) -> Stage:
        match stage:
            case Residual():
                return self._residual(stage)
            case Branches(first=first, second=second):
                return replace(stage, first=self._residual(first), second=self._residual(second))
            case PerLayerEmbedding():
                return replace(stage, table=self._vocabulary(stage.table))
            case Rescale():
                return stage
        raise LoadError(f"tensor-parallel-size cannot share {type(stage).__name__} among ranks")

    def _residual(self, residual: Residual) -> Residual:
        if isinstance(block := residual.block, PerLayerInput):
            return residual  # It is so small that a reduction would cost more than it saves.
        methods: dict[type, Any] = {
            Attention: self._attention,
            LatentAttention: self._latent_attention,
            Mlp: self._mlp,
            Moe: self._moe,
            Mamba2: self._mamba2,
            GatedDeltaNet: self._deltanet,
            ShortConv: self._short_conv,
        }
        if type(block) not in methods:
            raise LoadError(f"tensor-parallel-size cannot share {type(block).__name__} among ranks")
        return replace(residual, block=Summed(methods[type(block)](block), self._rank))

    def _attention(self, block: Attention) -> Attention:
        spec, state = block.spec, block.spec.state
        heads = self._even_share(spec.heads, "attention heads")
        kv_heads = self._share_or_copy(state.kv_heads, "key-value heads")
        sections = {
            "queries": heads.times(state.key_dim),
            "keys": kv_heads.times(state.key_dim),
            "values": kv_heads.times(state.value_dim),
            "gates": heads.times(state.value_dim),
        }
        own_state = self._kv_states.setdefault(state, replace(state, kv_heads=len(kv_heads.own)))
        sinks = spec.sinks and _vector(spec.sinks, heads)
        return replace(
            block,
            spec=replace(spec, heads=len(heads.own), state=own_state, sinks=sinks),
            input=self._by_outputs(block.input, *(sections[name] for name in block.projections)),
            output=self._by_inputs(block.output, heads.times(state.value_dim)),
            query_norm=block.query_norm and self._norm(block.query_norm, sections["queries"]),
            key_norm=block.key_norm and self._norm(block.key_norm, sections["keys"]),
        )

    def _latent_attention(self, block: LatentAttention) -> LatentAttention:
        """Its one latent serves all heads, so every rank computes and caches it."""
        spec, state = block.spec, block.spec.state
        heads = self._even_share(spec.heads, "attention heads")
        queries = heads.times(state.key_dim - block.key_up.outputs + block.key_up.inputs)
        if block.query_up:
            block = replace(block, query_up=self._by_outputs(block.query_up, queries))
        else:
            with_key = self._by_outputs(block.input, queries, _whole(state.key_dim))
            block = replace(block, input=with_key)
        return replace(
            block,
            spec=replace(spec, heads=len(heads.own), state=replace(state)),
            key_up=self._by_members(block.key_up, heads.own),
            value_up=self._by_members(block.value_up, heads.own),
            output=self._by_inputs(block.output, heads.times(block.value_up.outputs)),
        )

    def _mlp(self, block: Mlp) -> Mlp:
        width, down = block.down.inputs, block.down
        unit = self._mlp_unit(width)
        units = _Section(self._share(width // unit), width // unit, unit)
        sections = (units, units) if block.up.is_gated else (units,)
        return replace(
            block,
            up=self._by_outputs(block.up, *sections, ordered_by=down),
            down=self._by_inputs(down, units, ordered_by=down),
        )

    def _mlp_unit(self, width: int) -> int:
        """The largest that gives near-equal shares, so that quantized blocks stay whole."""
        ranks = self._rank.count
        for unit in (*BLOCK_SIZES, 2):
            each, rest = divmod(width // unit, ranks)
            is_even = not rest or each >= _BLOCKS_FOR_UNEVEN_SHARES or unit <= BLOCK_SIZES[-1]
            if width % unit == 0 and each and is_even:
                return unit
        raise _IndivisibleError(f"MLP of width {width}")

    def _moe(self, block: Moe) -> Moe:
        """Every rank routes every token, and runs whichever of the chosen experts it holds."""
        spec, count = block.experts, block.routing.experts
        if count < self._rank.count:
            raise _IndivisibleError(f"{count} experts")
        held = self._share(count)
        up, down = (self._by_members(each, held) for each in (spec.up, spec.down))
        return replace(
            block,
            routing=replace(block.routing, held=held),
            experts=replace(spec, up=up, down=down),
            shared=block.shared and self._mlp(block.shared),
            from_latent=block.from_latent
            and self._by_inputs(block.from_latent, _whole(block.from_latent.inputs)),
        )

    def _mamba2(self, block: Mamba2) -> Mamba2:
        scan, heads, keys, values = self._scan(block.scan)
        return replace(
            block,
            input=self._by_outputs(block.input, values, values, keys, keys),
            steps=self._by_outputs(block.steps, heads),
            conv=self._conv(block.conv, values, keys, keys),
            scan=scan,
            skip=_vector(block.skip, heads),
            norm=self._norm(block.norm, values),
            output=self._by_inputs(block.output, values),
        )

    def _deltanet(self, block: GatedDeltaNet) -> GatedDeltaNet:
        scan, heads, keys, values = self._scan(block.scan)
        return replace(
            block,
            input=self._by_outputs(block.input, keys, keys, values, values),
            controls=self._by_outputs(block.controls, heads, heads),
            conv=self._conv(block.conv, keys, keys, values),
            scan=scan,
            norm=self._norm(block.norm, values),
            output=self._by_inputs(block.output, values),
        )

    def _short_conv(self, block: ShortConv) -> ShortConv:
        channels = self._even_share(block.output.inputs, "channels of a convolution")
        return replace(
            block,
            input=self._by_outputs(block.input, channels, channels, channels),
            conv=self._conv(block.conv, channels),
            output=self._by_inputs(block.output, channels),
        )

    def _scan(self, spec: ScanSpec) -> tuple[ScanSpec, _Section, _Section, _Section]:
        """Returns the rank's spec, and its heads, keys and values."""
        heads = self._even_share(spec.heads, "recurrent heads")
        key_heads = self._share_or_copy(spec.key_heads, "groups of recurrent heads")
        own = replace(
            spec,
            heads=len(heads.own),
            key_heads=len(key_heads.own),
            decay_rates=_vector(spec.decay_rates, heads),
            step_bias=_vector(spec.step_bias, heads),
            state=replace(spec.state, pieces=len(heads.own)),
        )
        return own, heads, key_heads.times(spec.key_dim), heads.times(spec.value_dim)

    def _conv(self, spec: ConvSpec, *channels: _Section) -> ConvSpec:
        width = sum(each.own_width for each in channels)
        return replace(
            spec,
            weight=_vector(spec.weight, *channels),
            bias=spec.bias and _vector(spec.bias, *channels),
            state=RecurrentState(pieces=spec.state.pieces, piece_floats=width),
        )

    def _norm(self, norm: Norm, columns: _Section) -> Norm:
        weight, width = _vector(norm.weight, columns), columns.items * columns.width
        group = norm.group or width
        if group <= columns.own_width:
            return replace(norm, weight=weight)
        # Copied heads all have as many copies, so they leave a mean as it is.
        spread = Spread(self._rank, ranks=self._rank.count * group // width)
        return Norm(weight, norm.epsilon, spread=spread)

    def _share(self, count: int, index: int | None = None) -> range:
        """Shares differ by at most one, and the first is among the largest."""
        index, ranks = self._rank.index if index is None else index, self._rank.count
        return range(-(-count * index // ranks), -(-count * (index + 1) // ranks))

    def _even_share(self, count: int, name: str) -> _Section:
        if count % self._rank.count:
            raise _IndivisibleError(f"{count} {name}")
        return _Section(self._share(count), count)

    def _share_or_copy(self, count: int, name: str) -> _Section:
        """Where there are fewer than ranks, neighbouring ranks each get a copy of one."""
        if self._rank.count % count:
            return self._even_share(count, name)
        first = self._rank.index * count // self._rank.count
        return _Section(range(first, first + 1), count)

    def _vocabulary(self, matrix: Matrix) -> Matrix:
        size, ranks = matrix.outputs, self._rank.count
        if (units := -(-size // _VOCABULARY_UNIT)) < ranks:
            raise _IndivisibleError(f"vocabulary of {size} tokens")
        starts = (self._share(units, index).start * _VOCABULARY_UNIT for index in range(ranks))
        edges = (*starts, size)
        own = range(edges[self._rank.index], edges[self._rank.index + 1])
        return self._by_outputs(matrix, _Section(own, size), edges=edges)

    def _by_outputs(self, matrix: Matrix, *sections: _Section, **options: Any) -> Matrix:
        rows = _indices(*sections)
        shard = Shard(rank=self._rank, whole=matrix, rows=rows, **options)
        return replace(matrix, outputs=len(rows), shard=shard)

    def _by_inputs(self, matrix: Matrix, section: _Section, **options: Any) -> Matrix:
        shard = Shard(rank=self._rank, whole=matrix, columns=_indices(section), **options)
        return replace(matrix, inputs=section.own_width, shard=shard)

    def _by_members(self, stack: Matrix, members: range) -> Matrix:
        shard = Shard(rank=self._rank, whole=stack, members=members)
        active = -(-stack.active * len(members) // stack.count)  # For experts, on average.
        return replace(stack, count=len(members), active=active, shard=shard)
