"""Gemma 4: dense or with experts, and in small sizes with per-layer embeddings and shared KV."""

from dataclasses import replace

from llm.cache.specs import KvState
from llm.errors import UnsupportedError
from llm.layers.attention import Attention
from llm.layers.block import Branches, Layer, Rescale, Residual
from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from llm.models.builder import Builder
from llm.models.families.gemma3 import sandwich_layer
from llm.models.options import Options
from llm.models.registry import family, wrapper
from llm.ops.moe import RouterSpec
from llm.ops.norm import Norm
from llm.weights.specs import Vector, joined, linear_matrix

wrapper(
    "gemma4",
    "gemma4_unified",
    towers=("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio"),
)


@family("gemma4_text", "gemma4_unified_text")
def gemma4(config: Options) -> Decoder:
    if config.use_bidirectional_attention == "all":  # "vision" leaves a text causal.
        raise UnsupportedError("bidirectional attention")
    # These are read wherever the model has the blocks that they size.
    config.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
    config.ignore("vocab_size_per_layer_input")
    build = Builder.for_llama_like(config)
    kinds = build.layer_types("full_attention", "sliding_attention")
    first_sharing = len(kinds) - config.num_kv_shared_layers
    if set(kinds[: max(first_sharing, 0)]) != set(kinds):
        raise UnsupportedError("layers that share the KV cache of another model")
    input_width = getattr(config, "hidden_size_per_layer_input", 0)
    latest_states: dict[str, KvState] = {}
    layers: list[Layer] = []
    for index, kind in enumerate(kinds):
        shared_state = latest_states[kind] if index >= first_sharing else None
        build_layer, name = replace(build, config=config.for_layer(index)), f"layers.{index}"
        attention = _attention(build_layer, f"{name}.self_attn", kind, shared_state)
        latest_states[kind] = attention.spec.state
        width = build_layer.config.intermediate_size
        is_double = config.use_double_wide_mlp and shared_state is not None
        mlp = build.mlp(f"{name}.mlp", 2 * width if is_double else width)
        stages = list(sandwich_layer(build, name, attention, mlp))
        if getattr(config, "enable_moe_block", False):
            stages[1] = _mlp_beside_experts(build, name, mlp)
        if input_width:
            stages.append(_per_layer_input(build, index, input_width))
        layers.append((*stages, Rescale(Vector(name=f"{name}.layer_scalar", shape=(1,)))))
    if input_width:
        layers[0] = (_per_layer_embedding(build, input_width), *layers[0])
    return build.decoder(
        layers,
        embedding_scale=build.hidden**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        # Published checkpoints hold these for the sharing layers too, which never use them.
        skipped=tuple(
            rf"\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\."
            for index in range(first_sharing, len(kinds))
        ),
    )


def _attention(build: Builder, name: str, kind: str, shared_state: KvState | None) -> Attention:
    attention = build.attention(
        name,
        rope=build.rope(kind),
        window=build.window(kind),
        head_norms=("q_norm", "k_norm"),
        value_norm=Vector(name=None, shape=(build.head_dim,)),
        scale=1.0,
        sees_whole_images=kind == "sliding_attention",
    )
    queries, keys, _ = attention.input.layouts[0]
    keys_are_values = build.config.attention_k_eq_v and kind == "full_attention"
    if shared_state:
        spec = replace(attention.spec, state=shared_state, key_norm=None, value_norm=None)
        return replace(attention, spec=spec, input=joined(queries), projections=("queries",))
    if keys_are_values:
        return replace(attention, input=joined(queries, keys), projections=("queries", "keys"))
    return attention


def _mlp_beside_experts(build: Builder, name: str, mlp: Mlp) -> Branches:
    config, hidden = build.config, build.hidden
    count, active = config.num_experts, config.top_k_experts
    router_scale = Vector(
        name=f"{name}.router.scale", shape=(hidden,), transform=lambda w: w * hidden**-0.5
    )
    expert_scales = Vector(name=f"{name}.router.per_expert_scale", shape=(count,))
    moe = Moe(
        router_norm=Norm(router_scale, build.epsilon),
        router=build.router(f"{name}.router.proj", count),
        routing=RouterSpec(experts=count, active=active, expert_scales=expert_scales),
        experts_norm=build.norm(f"{name}.pre_feedforward_layernorm_2"),
        experts=build.experts(f"{name}.experts", count, active, config.moe_intermediate_size),
    )
    return Branches(
        first=Residual(
            norm=build.norm(f"{name}.pre_feedforward_layernorm"),
            block=mlp,
            output_norm=build.norm(f"{name}.post_feedforward_layernorm_1"),
        ),
        second=Residual(block=moe, output_norm=build.norm(f"{name}.post_feedforward_layernorm_2")),
        output_norm=build.norm(f"{name}.post_feedforward_layernorm"),
    )


def _per_layer_embedding(build: Builder, width: int) -> PerLayerEmbedding:
    config = build.config
    rows, layers = config.vocab_size_per_layer_input, config.num_hidden_layers
    if rows < config.vocab_size:
        raise UnsupportedError("per-layer embeddings for only some of the vocabulary")
    sum_scale = 2**-0.5  # Folded into both terms of the sum.
    norm_weight = Vector(
        name="per_layer_projection_norm.weight",
        shape=(width,),
        transform=lambda w: w.repeat(layers) * sum_scale,
    )
    return PerLayerEmbedding(
        table=build.table("embed_tokens_per_layer", rows, layers * width),
        table_scale=width**0.5 * sum_scale,
        projection=linear_matrix("per_layer_model_projection", layers * width, build.hidden),
        projection_scale=build.hidden**-0.5,
        norm=Norm(norm_weight, build.epsilon, group=width),
    )


def _per_layer_input(build: Builder, index: int, width: int) -> Residual:
    name = f"layers.{index}"
    block = PerLayerInput(
        layer=index,
        gates=linear_matrix(f"{name}.per_layer_input_gate", width, build.hidden),
        activation=build.activation,
        output=linear_matrix(f"{name}.per_layer_projection", build.hidden, width),
    )
    return Residual(block=block, output_norm=build.norm(f"{name}.post_per_layer_input_norm"))
