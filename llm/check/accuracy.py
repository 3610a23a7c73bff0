"""How far a model's predictions lie from those of transformers in fp32."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from llm.errors import LoadError, first_line
from llm.step import Floats, Tokens

# Prose and code from Python's own manual, which every installation has.
_TOPICS = (
    "types",
    "execmodel",
    "import",
    "formatstrings",
    "exceptions",
    "assignment",
    "calls",
    "try",
)
_MOST_CHARACTERS_IN_A_TOKEN = 8


class Agreement(NamedTuple):
    mean_kl: float
    top_1: float


def passages(tokenizer: Any, length: int) -> Tokens:
    """[passage, token]"""
    text_of = (" ".join(topics[name].split()) * 3 for name in _TOPICS)
    cut = (text[: length * _MOST_CHARACTERS_IN_A_TOKEN] for text in text_of)
    return np.array(
        [tokenizer.backend_tokenizer.encode(text).ids[:length] for text in cut], np.int32
    )


def exact_logits(folder: Path, texts: Tokens) -> Iterator[Floats]:
    try:
        # A wrapper may have no text-only class, and may be the one that ties the weights.
        is_wrapper = (
            type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        auto_class: Any = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
        model = auto_class.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load the model: {first_line(error)}") from error
    for tokens in texts:
        with torch.no_grad():
            logits = model(torch.from_numpy(tokens).long()[None], use_cache=False).logits
        yield logits[0].numpy()


def perplexity(logits: Floats, tokens: Tokens) -> float:
    sequels = torch.from_numpy(tokens[1:]).long()
    return float(torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), sequels).exp())


def agreement(exact: Iterable[Floats], found: Iterable[Floats]) -> Agreement:
    divergences, agreements = [], []
    for pair in zip(exact, found, strict=True):
        p, q = (torch.from_numpy(logits).log_softmax(-1) for logits in pair)
        divergences.append((p.exp() * (p - q)).sum(-1).clamp(min=0))
        agreements.append((p.argmax(-1) == q.argmax(-1)).float())
    return Agreement(*(float(torch.cat(each).mean()) for each in (divergences, agreements)))
