"""A model's own sampling defaults and end tokens."""

from typing import Annotated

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
    name = "generation_config.json"
    if not checkpoint.has_file(name):
        name = "config.json"
    given = {key: value for key, value in checkpoint.read_json(name).items() if value is not None}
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
