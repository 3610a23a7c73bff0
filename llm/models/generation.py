"""A model's own sampling defaults and end tokens."""

import logging
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from llm.errors import LoadError
from llm.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

Fraction = Annotated[float, Meta(ge=0, le=1)]


class GenerationDefaults(Struct, frozen=True, kw_only=True):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    end_tokens: frozenset[int]


class _GenerationConfig(Struct):
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Fraction = 1.0
    top_k: int = 0
    min_p: Fraction = 0.0
    repetition_penalty: float = 1.0
    eos_token_id: int | list[int] = []


def read_generation_defaults(
    checkpoint: Checkpoint, tokenizer_end: int | None
) -> GenerationDefaults:
    name = "generation_config.json"
    if not checkpoint.has_file(name):
        name = "config.json"
    given = {key: value for key, value in checkpoint.read_json(name).items() if value is not None}
    try:
        config = msgspec.convert(given, _GenerationConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"{name}: {error}") from error
    if config.repetition_penalty != 1:
        log.warning("%s sets repetition_penalty, which is not supported and not applied", name)
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return GenerationDefaults(
        temperature=config.temperature if config.do_sample else 0,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p,
        end_tokens=frozenset(token for token in (*ends, tokenizer_end) if token is not None),
    )
