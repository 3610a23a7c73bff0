"""Each model family that the one decoder runs, as a description of how it differs from Llama."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llm.errors import LoadError
from llm.models.rope import NO_ROPE, read_rope
from llm.models.spec import Activation, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def _llama(config: Any, context: int) -> ModelSpec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise LoadError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    by_type = "rope_type" not in config.rope_parameters
    kinds = config.layer_types if by_type else [None] * config.num_hidden_layers
    ropes = {kind: read_rope(config, head_dim, context, kind) for kind in set(kinds)}
    mlp = MlpSpec(width=config.intermediate_size)
    return ModelSpec(
        layers=tuple(LayerSpec(rope=ropes[kind], mlp=mlp) for kind in kinds),
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        activation=_ACTIVATIONS[_activation(config)],
        attention_scale=head_dim**-0.5,
    )


def _mistral(config: Any, context: int) -> ModelSpec:
    spec = _llama(config, context)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(spec.layers)
    sliding = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]
    return _with_layers(spec, sliding, window=config.sliding_window)


def _qwen3(config: Any, context: int) -> ModelSpec:
    return replace(_mistral(config, context), has_head_norms=True)


def _phi3(config: Any, context: int) -> ModelSpec:
    mlp = MlpSpec(width=config.intermediate_size, gate_up=("mlp.gate_up_proj",))
    return replace(_with_layers(_mistral(config, context), mlp=mlp), fused_qkv=True)


def _gemma3(config: Any, context: int) -> ModelSpec:
    return replace(
        _qwen3(config, context),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
        has_output_norms=True,
        norm_offset=1,
    )


def _mixtral(config: Any, context: int) -> ModelSpec:
    expert = "block_sparse_moe.experts.{}."
    experts = ExpertsSpec(
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        router="block_sparse_moe.gate",
        mlp=MlpSpec(
            width=config.intermediate_size,
            gate_up=(f"{expert}w1", f"{expert}w3"),
            down=f"{expert}w2",
        ),
    )
    return _with_layers(_mistral(config, context), mlp=None, experts=experts)


def _qwen3_moe(config: Any, context: int) -> ModelSpec:
    expert = "mlp.experts.{}."
    experts = ExpertsSpec(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        router="mlp.gate",
        normalized=config.norm_topk_prob,
        mlp=MlpSpec(
            width=config.moe_intermediate_size,
            gate_up=(f"{expert}gate_proj", f"{expert}up_proj"),
            down=f"{expert}down_proj",
        ),
    )
    step = config.decoder_sparse_step
    sparse = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    return _with_layers(_qwen3(config, context), list(sparse), mlp=None, experts=experts)


def _granite(config: Any, context: int) -> ModelSpec:
    return replace(
        _llama(config, context),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite_moe(config: Any, context: int) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        router="block_sparse_moe.router.layer",
        mlp=_granite_mlp("block_sparse_moe", config.intermediate_size),
    )
    return _with_layers(
        _granite(config, context), mlp=None, experts=experts if experts.count else None
    )


def _granite_4(config: Any, context: int) -> ModelSpec:
    """The hybrid class, when it has no Mamba layers."""
    shared = _granite_mlp("shared_mlp", config.shared_intermediate_size)
    spec = _with_layers(_granite_moe(config, context), mlp=shared)
    return spec if config.position_embedding_type == "rope" else _with_layers(spec, rope=NO_ROPE)


def _granite_mlp(name: str, width: int) -> MlpSpec:
    return MlpSpec(width=width, gate_up=(f"{name}.input_linear",), down=f"{name}.output_linear")


def _with_layers(spec: ModelSpec, only: list[int] | None = None, **changes: Any) -> ModelSpec:
    layers = (
        replace(layer, **changes) if only is None or index in only else layer
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


_FAMILIES: dict[str, Callable[[Any, int], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _mistral,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "gemma3_text": _gemma3,
    "granite": _granite,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "granitemoe": _granite_moe,
    "granitemoehybrid": _granite_4,
}
_FOREIGN_OPTIONS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


def is_native(config: Any) -> bool:
    return (
        config.model_type in _FAMILIES
        and _activation(config) in _ACTIVATIONS
        and not any(getattr(config, option, None) for option in _FOREIGN_OPTIONS)
    )


def describe(config: Any, context: int) -> ModelSpec:
    if not is_native(config):
        raise LoadError(
            f"this '{config.model_type}' model runs on --backend transformers only; the other "
            f"back ends run the usual forms of {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[config.model_type](config, context)
