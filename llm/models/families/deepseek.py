"""DeepSeek V2 and V3: latent attention, and routed experts beside shared ones."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from transformers.modeling_rope_utils import yarn_apply_mscale

from llm.cache.specs import KvState
from llm.errors import LoadError, UnsupportedError
from llm.layers.decoder import Decoder
from llm.layers.mla import LatentAttention
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.models.builder import Builder, deinterleaved, rows_by_head
from llm.models.options import Options
from llm.models.registry import family, wrapper
from llm.ops.attention import AttentionSpec
from llm.ops.moe import ExpertGroups, RouterSpec
from llm.ops.norm import Norm
from llm.weights.specs import Matrix, Part, Vector, joined, linear_matrix, linear_part

# transformers gives the latents' norms this epsilon, whatever the config states.
_LATENT_EPSILON = 1e-6

wrapper("kimi_k25", towers=("vision_tower", "mm_projector"))


@family("deepseek_v2", "deepseek_v3")
def deepseek(config: Options) -> Decoder:
    build, layers = Builder.for_llama_like(config), []
    routing = _softmax_routing if config.model_type == "deepseek_v2" else sigmoid_routing
    for index, name in enumerate(build.layer_names):
        is_dense = index < config.first_k_dense_replace
        attention = latent_attention(build, f"{name}.self_attn")
        mlp = feed_forward(build, f"{name}.mlp", is_dense, routing)
        layers.append(build.layer(name, attention, mlp))
    return build.decoder(layers, skipped=mtp_layers(config))


def mtp_layers(config: Options) -> tuple[str, ...]:
    """The multi-token prediction heads, which are stored as further layers."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0)
    return tuple(rf"\.layers\.{index}\." for index in range(first, first + (count or 0)))


def latent_attention(build: Builder, name: str) -> LatentAttention:
    config, hidden = build.config, build.hidden
    config.ignore("num_key_value_heads", "head_dim")  # transformers derives both.
    heads, rank, query_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
    plain_dim, rope_dim = config.qk_nope_head_dim, config.qk_rope_head_dim
    value_dim = config.v_head_dim

    def rope_first(heads: int, other_dim: int, module: str, inputs: int) -> Part:
        others, turned = rows_by_head(heads, other_dim, rope_dim)
        if getattr(config, "rope_interleave", True):
            turned = deinterleaved(turned)
        rows = torch.cat([turned, others], dim=1).flatten()
        return linear_part(f"{name}.{module}", len(rows), inputs, rows)

    def by_head(half: str, inputs: int, outputs: int, pick: Callable[[Tensor], Tensor]) -> Matrix:
        """GGUF stores each `half` of the matrix apart, in the shape that is needed here."""
        apart = Part(name=f"{name}.{half}.weight", shape=(heads, outputs, inputs))
        whole = Part(
            name=f"{name}.kv_b_proj.weight",
            shape=(heads * (plain_dim + value_dim), rank),
            view=lambda w: pick(w.view(heads, plain_dim + value_dim, rank)),
        )
        return Matrix(
            inputs=inputs,
            outputs=outputs,
            layouts=((whole,), (apart,)),
            count=heads,
            active=heads,
            role="precise",
        )

    query_norm, query_up = None, None
    if query_rank:
        queries = linear_part(f"{name}.q_a_proj", query_rank, hidden)
        query_norm = Norm(build.norm_weight(f"{name}.q_a_layernorm", query_rank), _LATENT_EPSILON)
        query_up = joined(rope_first(heads, plain_dim, "q_b_proj", query_rank))
    else:
        queries = rope_first(heads, plain_dim, "q_proj", hidden)
    return LatentAttention(
        spec=AttentionSpec(
            heads=heads,
            state=KvState(kv_heads=1, key_dim=rope_dim + rank, value_dim=rank, values_in_keys=True),
            scale=yarn_apply_mscale(config.rope_parameters, (plain_dim + rope_dim) ** -0.5),
            rope=build.rope(head_dim=rope_dim),
            key_norm=build.norm_weight(f"{name}.kv_a_layernorm", rank),
            norm_epsilon=_LATENT_EPSILON,
        ),
        input=joined(queries, rope_first(1, rank, "kv_a_proj_with_mqa", hidden)),
        query_norm=query_norm,
        query_up=query_up,
        key_up=by_head("k_b_proj", plain_dim, rank, lambda w: w[:, :plain_dim].mT),
        value_up=by_head("v_b_proj", rank, value_dim, lambda w: w[:, plain_dim:]),
        output=linear_matrix(f"{name}.o_proj", hidden, heads * value_dim),
    )


def sigmoid_routing(config: Options, router: str) -> RouterSpec:
    """V3's routing, which GLM and Nemotron have too."""
    _require_scoring(config, "sigmoid")
    count = config.n_routed_experts
    return RouterSpec(
        experts=count,
        active=config.num_experts_per_tok,
        scoring="sigmoid",
        bias=Vector(name=f"{router}.e_score_correction_bias", shape=(count,)),
        groups=_groups(config, ranked_by=2),
        is_normalized=config.norm_topk_prob,
        epsilon=1e-20,
        scale=config.routed_scaling_factor,
    )


def feed_forward(
    build: Builder,
    name: str,
    is_dense: bool,
    routing: Callable[[Options, str], RouterSpec] = sigmoid_routing,
) -> Mlp | Moe:
    config = build.config
    # Both are built, so that a model with only one kind has read all its options.
    dense, spec = build.mlp(name), routing(config, f"{name}.gate")
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    if is_dense:
        return dense
    return Moe(
        router=build.router(f"{name}.gate", spec.experts),
        routing=spec,
        experts=build.experts(f"{name}.experts", spec.experts, spec.active, width),
        shared=build.mlp(f"{name}.shared_experts", shared * width) if shared else None,
    )


def _require_scoring(config: Options, scoring: str) -> None:
    """transformers ignores `scoring_func`, so its classes could not honour another one either."""
    if (stated := getattr(config, "scoring_func", scoring)) != scoring:
        raise LoadError(f"'{config.model_type}' with scoring_func = {stated!r} is not supported")


def _softmax_routing(config: Options, router: str) -> RouterSpec:
    _require_scoring(config, "softmax")
    spec = RouterSpec(
        experts=config.n_routed_experts,
        active=config.num_experts_per_tok,
        is_normalized=False,
        scale=config.routed_scaling_factor,
    )
    if config.topk_method == "group_limited_greedy":
        return replace(spec, groups=_groups(config, ranked_by=1))
    if config.topk_method != "greedy":
        raise UnsupportedError(f"topk_method = {config.topk_method!r}")
    config.ignore("n_group", "topk_group")
    return spec


def _groups(config: Options, ranked_by: int) -> ExpertGroups | None:
    count, kept = config.n_group or 1, config.topk_group or 1
    return None if kept == count else ExpertGroups(count=count, kept=kept, ranked_by=ranked_by)
