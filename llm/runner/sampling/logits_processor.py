"""The operator's own logits processor."""

import logging
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from llm.errors import GenerationError, LoadError, first_line
from llm.step import BANNED_LOGIT, Floats, Tokens

log = logging.getLogger(__name__)

Processor = Callable[[Tokens, Tokens, Floats], Any]
Factory = Callable[[Tokenizer], Processor]


def load_factory(name: str) -> Factory:
    sys.path.append(str(Path.cwd()))
    try:
        factory: Factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise LoadError(
            f"cannot import the logits-processor {name}: {first_line(error)}"
        ) from error
    if not callable(factory):
        raise LoadError(f"the logits-processor {name} is not callable; give module:factory")
    return factory


def try_factory(factory: Factory, tokenizer: Tokenizer) -> None:
    try:
        processor = factory(tokenizer)
    except Exception as error:
        raise LoadError(f"the logits-processor's factory failed: {first_line(error)}") from error
    if not callable(processor):
        raise LoadError("the logits-processor's factory returned nothing that can be called")


def is_reusable(factory: Factory) -> bool:
    return bool(getattr(factory, "reusable", False))


class LogitsProcessor:
    """One execution context's processor. It outlives a request only if declared reusable."""

    def __init__(self, factory: Factory, tokenizer: Tokenizer) -> None:
        self._factory = factory
        self._tokenizer = tokenizer
        self._processor: Processor | None = None

    def reset(self) -> None:
        if not is_reusable(self._factory):
            self._processor = None

    def apply(self, prompt: Tokens, generated: Tokens, logits: Floats) -> None:
        try:
            if self._processor is None:
                self._processor = self._factory(self._tokenizer)
            if (result := self._processor(prompt, generated, logits)) is not None:
                logits[:] = np.reshape(result, logits.shape)
            if not np.isfinite(logits.max()):
                raise ValueError("the logits hold a NaN or +inf, or nothing but -inf")
        except BaseException as error:
            log.exception("The logits processor failed")
            raise GenerationError("The server's logits processor failed.") from error
        np.clip(logits, BANNED_LOGIT, -BANNED_LOGIT, out=logits)
