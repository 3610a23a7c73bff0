"""A model's config.json, read with transformers' own defaults for its architecture."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from transformers import CONFIG_MAPPING

from llm.errors import LoadError
from llm.models.rope import refuse_unusable_rope, stretched_context
from llm.weights.checkpoint import Checkpoint
from llm.weights.pooling_config import PoolingConfig, read_pooling_config

_MOST_LAYERS = 4096
_SIZES = {
    "num_hidden_layers": _MOST_LAYERS,
    "hidden_size": 1 << 20,
    "vocab_size": 1 << 24,
    "num_attention_heads": 1 << 16,
    "num_key_value_heads": 1 << 16,
    "max_position_embeddings": (1 << 31) - 1,
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    whole: Any
    text: Any  # The text model's config, which is `whole` unless the model also sees or hears.
    is_quantized: bool = False  # Its safetensors hold codes and scales in place of some weights.
    pooling: PoolingConfig | None = None  # None for a model that generates.

    @property
    def model_type(self) -> str:
        return str(self.whole.model_type)

    @property
    def vocab_size(self) -> int:
        return int(self.text.vocab_size)

    @property
    def default_context(self) -> int:
        if self.pooling and self.pooling.max_tokens:
            return min(self.pooling.max_tokens, self._stated_context)
        return self._stated_context

    @property
    def longest_context(self) -> int:
        longest = max(self._stated_context, stretched_context(self.text))
        return min(longest, self._plain_attention_limit)

    @property
    def _stated_context(self) -> int:
        return min(int(self.text.max_position_embeddings), self._plain_attention_limit)

    @property
    def _plain_attention_limit(self) -> int:
        """Past their first chunk, Qwen's 1M models need dual chunk attention, which we lack."""
        dual_chunk = getattr(self.text, "dual_chunk_attention_config", None)
        size = dual_chunk.get("chunk_size") if isinstance(dual_chunk, dict) else None
        return size if isinstance(size, int) and size > 0 else sys.maxsize

    @property
    def is_tied(self) -> bool:
        """A wrapper may state it in either config. A stored output matrix is used all the same."""
        return any(getattr(each, "tie_word_embeddings", False) for each in (self.whole, self.text))


def read_config(checkpoint: Checkpoint, may_pool: bool = True) -> ModelConfig:
    config = parse_config(checkpoint.config())
    if not may_pool:
        return config
    return replace(config, pooling=read_pooling_config(checkpoint, config.whole))


def parse_config(given: dict[str, Any]) -> ModelConfig:
    """Refuses what no back end can run."""
    model_type = str(given.get("model_type"))
    sections = [each for each in (given, given.get("text_config")) if isinstance(each, dict)]
    if any(each.get("index_topk") or each.get("sparse_attention_config") for each in sections):
        raise LoadError(
            f"'{model_type}' has sparse attention with an indexer, which is not supported"
        )
    if model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"transformers does not know the architecture '{model_type}', "
            "and no code from a model's repository is run"
        )
    for section in sections:
        _check_section(section)
    try:
        whole = CONFIG_MAPPING[model_type](**given)
    except Exception as error:
        raise invalid_config(error) from error
    if whole.is_encoder_decoder:
        raise LoadError(f"'{model_type}' is an encoder-decoder model, which is not supported")
    text = whole.get_text_config()
    if not all(getattr(text, name, 0) for name in ("max_position_embeddings", "vocab_size")):
        raise LoadError(f"'{model_type}' is not supported: it states no context or no vocabulary")
    if not getattr(text, "is_causal", True):
        raise LoadError(f"this '{model_type}' model attends in both directions, so it cannot write")
    refuse_unusable_rope(text)
    is_quantized = any(each.get("quantization_config") for each in sections)
    return ModelConfig(whole=whole, text=text, is_quantized=is_quantized)


def invalid_config(error: Exception) -> LoadError:
    # transformers names the field on one line, and its value on the next.
    return LoadError(f"config.json is not valid: {' '.join(str(error).split())}")


def _check_section(section: dict[str, Any]) -> None:
    for name, most in _SIZES.items():
        if isinstance(value := section.get(name), int) and not 1 <= value <= most:
            raise LoadError(f"config.json is not valid: {name} is {value}, not from 1 to {most}")
