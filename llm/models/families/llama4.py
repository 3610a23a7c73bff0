"""Llama 4: chunked attention with RoPE, full attention without, and experts."""

from dataclasses import replace

from llm.cache.specs import Window
from llm.errors import UnsupportedError
from llm.layers.attention import Attention
from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder, deinterleaved, rows_by_head
from llm.models.options import Options
from llm.models.registry import family, wrapper
from llm.ops.attention import QueryScaling
from llm.ops.moe import RouterSpec
from llm.weights.specs import Part, Vector, joined

wrapper("llama4", towers=("vision_model", "multi_modal_projector"))


@family("llama4_text")
def llama4(config: Options) -> Decoder:
    # transformers has turned these into lists of layers.
    config.ignore("interleave_moe_layer_step", "no_rope_layer_interval")
    build, layers = Builder.for_llama_like(config), []
    chunks = Window(config.attention_chunk_size, is_chunked=True)
    scaling = QueryScaling(strength=config.attn_scale, period=config.floor_scale, offset=1)
    query_scaling = scaling if config.attn_temperature_tuning else None
    for index, kind in enumerate(build.layer_types("full_attention", "chunked_attention")):
        name, window = f"layers.{index}", chunks if kind == "chunked_attention" else None
        attention = build.attention(f"{name}.self_attn", window=window)
        if config.no_rope_layers[index]:  # Despite its name, it marks the layers that have RoPE.
            attention = _with_rope(build, attention)
        else:
            spec = replace(attention.spec, query_scaling=query_scaling)
            attention = replace(attention, spec=spec)
        mlp = _feed_forward(build, f"{name}.feed_forward", index)
        layers.append(build.layer(name, attention, mlp))
    return build.decoder(layers)


def _with_rope(build: Builder, attention: Attention) -> Attention:
    rope, dim = build.rope(), build.head_dim
    spec = replace(attention.spec, rope=rope)
    if build.config.use_qk_norm:
        # The norm follows RoPE. A pure rotation keeps a head's length, so it can go first.
        if rope.amplitude != 1:
            raise UnsupportedError("a query and key norm after a RoPE that scales the heads")
        ones = Vector(name=None, shape=(dim,))
        spec = replace(spec, query_norm=ones, key_norm=ones)

    def paired_by_halves(part: Part) -> Part:
        [rows] = rows_by_head(part.shape[0] // dim, dim)
        return replace(part, rows=deinterleaved(rows).flatten())

    queries, keys, values = attention.input.layouts[0]
    projections = joined(paired_by_halves(queries), paired_by_halves(keys), values)
    return replace(attention, spec=spec, input=projections)


def _feed_forward(build: Builder, name: str, index: int) -> Mlp | Moe:
    config, hidden = build.config, build.hidden
    count, active = config.num_local_experts, config.num_experts_per_tok
    width, dense_width = config.intermediate_size, config.intermediate_size_mlp
    if index not in config.moe_layers:
        return build.mlp(name, dense_width)
    up = Part(
        name=f"{name}.experts.gate_up_proj", shape=(count, 2 * width, hidden), is_transposed=True
    )
    down = Part(name=f"{name}.experts.down_proj", shape=(count, hidden, width), is_transposed=True)
    experts = build.experts(f"{name}.experts", count, active, width, stacked=(up, down))
    return Moe(
        router=build.router(f"{name}.router", count),
        routing=RouterSpec(experts=count, active=active, scoring="sigmoid", is_normalized=False),
        experts=replace(experts, weighs_inputs=True),
        shared=build.mlp(f"{name}.shared_expert"),
    )
