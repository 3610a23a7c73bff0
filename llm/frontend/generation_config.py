"""A model's own sampling defaults and end tokens."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from llm.errors import LoadError
from llm.weights.checkpoint import Checkpoint

Fraction = Annotated[float, Meta(ge=0, le=1)]


class GenerationDefaults(Struct, frozen=True, kw_only=True):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float


class _GenerationConfig(Struct):
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Fraction = 1.0
    top_k: int = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    eos_token_id: int | list[int] = []


def read_generation_config(
    checkpoint: Checkpoint, tokenizer_end: int | None
) -> tuple[GenerationDefaults, frozenset[int]]:
    # A wrapper may state its end tokens in the text model's section alone.
    name, given = "config.json", _without_nulls(checkpoint.read_json("config.json"))
    given = _without_nulls(given.get("text_config", {})) | given
    if checkpoint.has_file("generation_config.json"):
        name, model_ends = "generation_config.json", given.get("eos_token_id", [])
        given = {"eos_token_id": model_ends} | _without_nulls(checkpoint.read_json(name))
    try:
        config = msgspec.convert(given, _GenerationConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"{name}: {error}") from error
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    defaults = GenerationDefaults(
        temperature=config.temperature if config.do_sample else 0,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
    )
    return defaults, frozenset(token for token in (*ends, tokenizer_end) if token is not None)


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}
