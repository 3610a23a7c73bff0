"""A model's end tokens and sampling defaults, which the settings may override."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from llm.errors import LoadError
from llm.settings import Fraction, GenerationOverrides
from llm.weights.checkpoint import Checkpoint


class GenerationDefaults(Struct, frozen=True, kw_only=True):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float = 0
    frequency_penalty: float = 0
    max_new_tokens: int | None = None  # Caps every reply, as in vLLM.


class _GenerationConfig(Struct):
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Fraction = 1.0
    top_k: int = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    eos_token_id: int | list[int] = []


def read_generation_config(
    checkpoint: Checkpoint, tokenizer_end: int | None, overrides: GenerationOverrides | None = None
) -> tuple[GenerationDefaults, frozenset[int]]:
    # A wrapper may state its end tokens in the text model's section alone.
    name, given = "config.json", _without_nulls(checkpoint.config())
    given = _without_nulls(given.get("text_config", {})) | given
    if (stated := checkpoint.generation_config()) is not None:
        name, model_ends = "generation_config.json", given.get("eos_token_id", [])
        given = {"eos_token_id": model_ends} | _without_nulls(stated)
    try:
        config = msgspec.convert(given, _GenerationConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"{name}: {error}") from error
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    changes = _without_nulls(msgspec.structs.asdict(overrides or GenerationOverrides()))
    # Whoever gives a temperature wants it used, even with a model that is greedy by default.
    samples = changes.pop("do_sample", config.do_sample or "temperature" in changes)
    defaults = GenerationDefaults(
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
    )
    defaults = msgspec.structs.replace(
        defaults, **changes | ({} if samples else {"temperature": 0})
    )
    return defaults, frozenset(token for token in (*ends, tokenizer_end) if token is not None)


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}
