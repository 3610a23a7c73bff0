"""A model's config.json, read with transformers' own defaults for its architecture."""

from typing import Any

from transformers import CONFIG_MAPPING

from llm.errors import LoadError, first_line
from llm.models.rope import refuse_dynamic_rope
from llm.weights.checkpoint import Checkpoint

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


def read_config(checkpoint: Checkpoint) -> Any:
    """The config of the text model. Refuses what no back end can run."""
    given = checkpoint.read_json("config.json")
    model_type = str(given.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"transformers does not know the architecture '{model_type}', "
            "and no code from a model's repository is run"
        )
    if given.get("quantization_config"):
        raise LoadError("quantized checkpoints are not supported; use the original weights")
    try:
        whole = CONFIG_MAPPING[model_type](**given)
    except Exception as error:
        raise LoadError(f"config.json is not valid: {first_line(error)}") from error
    if whole.is_encoder_decoder:
        raise LoadError(f"'{model_type}' is an encoder-decoder model, which is not supported")
    config = whole.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        kind = min(others).replace("linear_attention", "Mamba or linear attention")
        raise LoadError(f"'{model_type}' has {kind} layers; only plain attention is supported")
    if not all(getattr(config, name, 0) for name in ("max_position_embeddings", "vocab_size")):
        raise LoadError(f"'{model_type}' is not supported: it states no context or no vocabulary")
    refuse_dynamic_rope(config)
    return config
