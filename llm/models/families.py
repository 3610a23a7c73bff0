"""Each model family, as a description of how it differs from Llama."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig

from llm.errors import LoadError, first_line
from llm.models.rope import Rope, read_rope
from llm.models.spec import MlpNames, ModelSpec


def _llama(config: Any) -> ModelSpec:
    if config.hidden_act != "silu":
        raise LoadError(f"the activation '{config.hidden_act}' is not supported")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise LoadError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope=read_rope(config, head_dim),
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=head_dim**-0.5,
    )


def _granite(config: Any) -> ModelSpec:
    return replace(
        _llama(config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite_4(config: Any) -> ModelSpec:
    """Granite 4's dense models use the hybrid class, with no Mamba layers and no experts."""
    if any(kind not in ("attention", "full_attention") for kind in config.layer_types):
        raise LoadError("this Granite model has Mamba layers, which are not supported")
    if config.num_local_experts:
        raise LoadError("this Granite model is a mixture of experts, which is not supported")
    spec = replace(
        _granite(config),
        intermediate=config.shared_intermediate_size,
        mlp_names=MlpNames(("shared_mlp.input_linear",), "shared_mlp.output_linear"),
    )
    if config.position_embedding_type != "rope":
        return replace(spec, rope=Rope(torch.zeros(spec.head_dim // 2)))
    return spec


_FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": _llama,
    "granite": _granite,
    "granitemoehybrid": _granite_4,
}


def describe(config_json: dict[str, Any]) -> ModelSpec:
    model_type = str(config_json.get("model_type"))
    if model_type not in _FAMILIES:
        raise LoadError(
            f"the architecture '{model_type}' is not supported; these are: {', '.join(_FAMILIES)}"
        )
    if config_json.get("quantization_config"):
        raise LoadError("quantized checkpoints are not supported; use the original weights")
    try:
        return _FAMILIES[model_type](AutoConfig.for_model(**config_json))
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"config.json is not valid: {first_line(error)}") from error
