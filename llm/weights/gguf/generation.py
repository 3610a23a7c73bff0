"""Reads a model's end tokens and sampling defaults from a GGUF file's metadata."""

import logging
from collections.abc import Mapping
from typing import Any

from llm.weights.gguf.vocabulary import CONTROL, USER_DEFINED, StoredVocabulary, read_vocabulary

log = logging.getLogger(__name__)

# A file has room for only three end tokens, and often names one. llama.cpp knows these by name.
_END_NAMES = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|eot|>", "<|eom|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "</s>"),
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "[e~[", "<｜end▁of▁sentence｜>"),
    }
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED_SAMPLING = (
    "general.sampling.mirostat",
    "general.sampling.xtc_probability",
    "tokenizer.ggml.suppress_tokens",
)


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the model's generation_config.json would hold."""
    config: dict[str, Any] = {"eos_token_id": _end_tokens(read_vocabulary(metadata))}
    for key, name in _SAMPLING.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            # The file holds float32, in which 0.7 is 0.699999988.
            config[name] = float(f"{value:.6g}") if isinstance(value, float) else value
    if unsupported := [key for key in _UNSUPPORTED_SAMPLING if metadata.get(key)]:
        log.warning("The GGUF file sets %s, which hotslot does not apply", ", ".join(unsupported))
    return config


def _end_tokens(vocabulary: StoredVocabulary) -> list[int]:
    kinds = vocabulary.token_type
    found = {
        text: token
        for token, text in enumerate(vocabulary.tokens)
        # In Gemma, </s> is an added token for HTML.
        if text in _END_NAMES
        and (kinds[token] == CONTROL or (kinds[token] == USER_DEFINED and text != "</s>"))
    }
    # In gpt-oss and Solar, <|end|> closes a message, and the reply goes on.
    if found.keys() & {"<|call|>", "<|calls|>"}:
        found.pop("<|end|>", None)
    stated = (vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id)
    return list(dict.fromkeys(each for each in (*stated, *found.values()) if each is not None))
