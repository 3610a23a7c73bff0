"""The settings that a draft model runs with, and what rules one out before any weights load."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from tokenizers import Tokenizer

from llm.errors import LoadError, UnsupportedError
from llm.models.config import ModelConfig
from llm.models.registry import describe
from llm.runner.capacity import DRAFT_STEP_TOKENS
from llm.settings import EngineSettings


@contextmanager
def naming_draft(model: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"draft-model {model}: {error}") from error


def draft_settings(settings: EngineSettings, model: str) -> EngineSettings:
    if settings.speculation == "off":
        raise LoadError("it cannot go with --speculation off")
    return replace(
        settings,
        model=model,
        quantization=settings.draft_quantization,
        lora_modules=None,
        max_model_len=None,
        max_num_batched_tokens=DRAFT_STEP_TOKENS,
        # Its steps are all small enough for graphs, so a bypass would save no memory.
        max_graph_capture_tokens=None if settings.enforce_eager else sys.maxsize,
    )


def refuse_other_backend(settings: EngineSettings, device_kind: str, config: ModelConfig) -> None:
    """Elsewhere, verifying a draft could change the last bits of the logits."""
    if config.pooling:
        raise LoadError(f"{settings.model} does not generate text")
    name = device_kind if settings.backend == "auto" else settings.backend
    try:
        describe(config)
    except UnsupportedError:
        name = "transformers"
    if name != "cpu":
        raise LoadError(f"both models need the cpu back end, but {settings.model} gets {name}")


def refuse_other_vocabulary(served: Tokenizer, draft: Tokenizer) -> None:
    ours, theirs = served.get_vocab(), draft.get_vocab()
    if ours == theirs:
        return
    token = min(number for _, number in ours.items() ^ theirs.items())
    raise LoadError(
        f"its vocabulary is not the served model's: token {token} is "
        f"{draft.id_to_token(token)!r} in place of {served.id_to_token(token)!r}"
    )
